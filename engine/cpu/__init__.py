"""The fused CPU backend: a whole forward pass in one call to C that is compiled for the machine."""
