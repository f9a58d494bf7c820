"""Samplers: logits and bitmasks in, tokens out.

All of them take the same steps: the mask, bias, penalties and bans; logprobs; temperature; top-k,
top-p and min-p; and an inverse CDF in order of token id. Top-k and top-p keep every token that ties
with the last one kept.
"""

import torch

from formwork.engine.errors import ModelRefused
from formwork.engine.gpu.support import triton_obstacle
from formwork.engine.protocols import Sampler
from formwork.engine.sampling.batched import BatchedSampler
from formwork.engine.sampling.host import HostSampler


def create_sampler(kind: str, device: torch.device | str, vocab_size: int) -> Sampler:
    """Builds the sampler that `kind`, a value of `--sampler`, names."""
    device = torch.device(device)
    if kind == "auto":
        kind = "triton" if device.type == "cuda" and not triton_obstacle(device) else "torch"
    if kind == "torch":
        return HostSampler(vocab_size) if device.type == "cpu" else BatchedSampler(device, vocab_size)
    if obstacle := triton_obstacle(device):
        raise ModelRefused(f"The Triton sampler can't run: {obstacle}. Use --sampler torch.")
    from formwork.engine.sampling.fused import TritonSampler

    return TritonSampler(device, vocab_size)
