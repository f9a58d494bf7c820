"""Logit bias, penalties and bans. They touch few tokens, so only those are read and written."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from formwork.engine.gpu.transfer import upload
from formwork.engine.protocols import SampleRow


def adjust(logits: Tensor, rows: Sequence[SampleRow]) -> Tensor:
    """Applies logit bias, penalties and bans. It may change `logits` in place."""
    edits = [
        _edits(index, row)
        for index, row in enumerate(rows)
        if row.banned or row.sampling.logit_bias or row.sampling.penalized
    ]
    if not edits:
        return logits
    if any(row.sampling.logit_bias or row.sampling.penalized for row in rows):
        logits = logits.float()  # Half precision would round a small penalty away.
    places, amounts = (upload(np.hstack(part), logits.device) for part in zip(*edits, strict=True))
    indexes, tokens = places
    bias, repetition, penalty = amounts
    values = logits[indexes, tokens] + bias
    values = torch.where(values > 0, values / repetition, values * repetition) - penalty
    logits[indexes, tokens] = values.masked_fill_(penalty.isinf(), -torch.inf).to(logits.dtype)
    return logits


def _edits(index: int, row: SampleRow) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Lists a row's logit edits, as columns of (row index, token) and of (bias, repetition, penalty)."""
    sampling = row.sampling
    repeats = sampling.repetition_penalty != 1
    biased, prompt, output, banned = (
        np.fromiter(ids, np.int64)
        for ids in (sampling.logit_bias, row.prompt if repeats else (), row.output, row.banned)
    )
    named = np.concatenate([biased, prompt, output, banned])
    tokens, columns = np.unique(named, return_inverse=True)
    biased, prompt, output, banned = np.split(columns, np.cumsum([len(biased), len(prompt), len(output)]))

    amounts = np.zeros((3, len(tokens)), np.float32)
    bias, repetition, penalty = amounts
    bias[biased] = list(sampling.logit_bias.values())
    repetition[:] = 1
    # The bounds keep a finite logit finite.
    repetition[prompt] = repetition[output] = min(max(sampling.repetition_penalty, 1e-20), 1e20)
    counts = np.bincount(output, minlength=len(tokens))
    penalty[:] = counts * sampling.frequency_penalty + (counts > 0) * sampling.presence_penalty
    penalty[banned] = np.inf
    return np.stack([np.full_like(tokens, index), tokens]), amounts
