"""Turns a sequence's settled tokens into text and events."""
