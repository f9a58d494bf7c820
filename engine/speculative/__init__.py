"""Speculative decoding without a draft model: guesses at the next tokens, and how many to verify."""
