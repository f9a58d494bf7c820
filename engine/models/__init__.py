"""Loads a model, and runs any standard decoder through transformers' own code."""
