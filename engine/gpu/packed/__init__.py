"""Matrices that stay quantized on the device, and the kernels that read them."""
