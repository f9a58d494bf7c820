"""The fused path: a whole pass of a model in one call to C, compiled for the machine."""
