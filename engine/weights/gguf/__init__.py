"""GGUF files, read as the transformers model that llama.cpp converted."""
