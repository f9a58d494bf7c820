"""Gathers the image embeddings and M-RoPE positions for the tokens of a forward pass."""

from typing import NamedTuple

import torch
from torch import Tensor

from formwork.engine.models.batch import Batch
from formwork.engine.models.device import on_device


class ImageRows(NamedTuple):
    rows: Tensor
    embeddings: Tensor
    deepstack: list[Tensor]
    """Further image embeddings. Number `i` is added to the image's rows after layer `i`."""
    rope_positions: Tensor
    """The M-RoPE positions of all the pass's tokens, of shape (3, tokens)."""
    rope_axes: tuple[int, ...]
    """The M-RoPE axis of each of RoPE's frequencies. Empty if the model has no M-RoPE."""


def image_rows(batch: Batch, device: torch.device, dtype: torch.dtype) -> ImageRows | None:
    rows: list[int] = []
    parts = []
    axes: tuple[int, ...] = ()
    for segment, first in zip(batch.segments, batch.row_starts.tolist(), strict=False):
        if segment.images is None:
            continue
        axes = segment.images.rope_axes
        for span in segment.image_spans:
            start, end = max(span.start, segment.start), min(span.end, segment.end)
            rows += range(first + start - segment.start, first + end - segment.start)
            part = slice(start - span.start, end - span.start)
            parts.append([states[part] for states in (span.embeddings, *span.deepstack)])
    if not rows:
        return None
    embeddings, *deepstack = (torch.cat(level).to(device, dtype) for level in zip(*parts, strict=True))
    positions = on_device(batch.rope_positions, device)
    return ImageRows(on_device(rows, device), embeddings, deepstack, positions, axes)
