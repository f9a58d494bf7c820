"""The fused GPU layers: a few Triton kernels each, on the weights of transformers' own model."""
