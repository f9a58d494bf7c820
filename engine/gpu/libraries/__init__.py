"""Attention from other packages, for long prompts, where one is installed."""
