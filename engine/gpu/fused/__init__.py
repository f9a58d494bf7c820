"""The fused GPU layers: a few Triton launches each, on the weights of transformers' own model."""
