"""Tensor parallelism: one model on several devices, with a process for each.

Every rank runs a narrower model, and sums its results with the others' after attention and after each
MLP. Rank 0 is the engine's own process. It alone schedules and samples.
"""
