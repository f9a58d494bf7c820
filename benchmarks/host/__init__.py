"""Measures the engine's CPU overhead per token in a large batch, with a simulated GPU."""
