"""Guesses at the next free tokens, and how many of them are worth a place in the pass."""
