"""Runs a decoder through transformers' own layers, around Formwork's caches."""
