"""Each family's speed and memory on the fused CPU path, beside llama.cpp's on the same F16 file."""
