"""Turns documents into checked records, for `formwork extract` and `LLM.extract`."""
