"""Weight matrices that stay quantized on the GPU, and the kernels that read them."""
