"""Layers in a few launches each, on the weights of transformers' own model."""
