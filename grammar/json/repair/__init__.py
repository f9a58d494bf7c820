"""Keeps a mask from spoiling a value: rewrites what the model wrote in its own form, and ends loops."""
