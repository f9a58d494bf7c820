"""Turns a sequence's final tokens into text and stream events."""
