"""Attention from FlashAttention or FlashInfer, for long prompts, where one is installed."""
