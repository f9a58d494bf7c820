"""Weight matrices in the form that the kernels multiply, and the cache of them on disk."""
