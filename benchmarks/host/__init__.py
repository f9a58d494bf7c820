"""The host's time for each token of a large batch, around a device that computes nothing."""
