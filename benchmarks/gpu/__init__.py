"""The GPU benchmark, `make gpu`: speeds on random weights, checked against their targets."""
