"""Constrained decoding: schema analysis, the grammar compiler and its cache, token masks and jump-forward."""
