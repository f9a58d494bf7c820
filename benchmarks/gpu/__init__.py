"""The floors of the GPU path, measured offline on random weights: `make gpu`."""
