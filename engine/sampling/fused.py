"""The GPU sampler that runs on Triton kernels."""

import numpy as np
import torch
import triton
from torch import Tensor

from formwork.engine.sampling import kernels
from formwork.engine.sampling.device import DeviceSampler

_CHUNK = 4096


class TritonSampler(DeviceSampler):
    def _choose(self, logits: Tensor, bits: Tensor | None, settings: Tensor, truncates: bool) -> Tensor:
        return choose_tokens(logits, bits, settings, truncates)


# The interpreter computes with numpy, which would warn of infinities that the kernels go on to discard.
@np.errstate(all="ignore")
def choose_tokens(logits: Tensor, bits: Tensor | None, settings: Tensor, truncates: bool) -> Tensor:
    """Launches the Triton kernels that sample a token for each row.

    `settings` has a row of `Settings` for each row of `logits`.
    """
    rows, vocab_size = logits.shape
    chunks = triton.cdiv(vocab_size, _CHUNK)
    floors = settings.new_empty(rows) if truncates else None
    summary = settings.new_empty((rows, chunks, 2))
    tokens = torch.empty(rows, dtype=torch.int32, device=logits.device)
    batch = (logits, logits.stride(0), bits, settings, floors)
    if truncates:
        # One program walks the whole row several times, so it gets many threads.
        kernels.find_floor[rows,](*batch, vocab_size, _CHUNK, num_warps=16)
    kernels.summarize_chunks[rows, chunks](*batch, summary, vocab_size, _CHUNK, num_warps=4)
    padded_chunks = triton.next_power_of_2(chunks)
    kernels.pick_token[rows,](*batch, summary, tokens, vocab_size, _CHUNK, padded_chunks, num_warps=8)
    return tokens
