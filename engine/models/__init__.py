"""Runs a model through transformers' own layers, with Formwork's paged attention and caches."""
