"""Reads checkpoints and adapters: safetensors, GGUF, quantized weights and LoRA."""
