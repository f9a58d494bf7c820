"""Paged attention in plain torch, for any device."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from formwork.engine.models.batch import Batch
from formwork.engine.models.decoder import Attend, AttentionLayer


class _Span(NamedTuple):
    """One segment's rows, and the slots of every position up to its last."""

    rows: slice
    slots: Tensor
    distances: Tensor
    """How far each position lies behind each row."""


class PagedCache:
    """Each layer's keys and values have the shape (blocks, block_size, kv_heads, dim)."""

    def __init__(
        self,
        layers: Sequence[AttentionLayer],
        block_count: int,
        block_size: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        def allocate(heads: int, dim: int) -> Tensor:
            # Left uninitialized, so that the system commits its pages only as they are written.
            return torch.empty(block_count, block_size, heads, dim, dtype=dtype, device=device)

        self.keys = [allocate(layer.kv_heads, layer.key_dim) for layer in layers]
        self.values = [allocate(layer.kv_heads, layer.value_dim) for layer in layers]
        self._block_size = block_size
        self._device = device

    @staticmethod
    def token_bytes(layers: Sequence[AttentionLayer], dtype: torch.dtype) -> int:
        return dtype.itemsize * sum(layer.kv_heads * (layer.key_dim + layer.value_dim) for layer in layers)

    def attention(self, batch: Batch) -> Attend:
        new_slots = torch.from_numpy(batch.slots).to(self._device, torch.long)
        spans = self._spans(batch)
        masks = {}

        def attend(layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys = self.keys[layer.index].flatten(0, 1).index_copy_(0, new_slots, key)
            values = self.values[layer.index].flatten(0, 1).index_copy_(0, new_slots, value)
            if layer.window not in masks:
                masks[layer.window] = [_visible(span, layer.window) for span in spans]
            parts = [
                _attend(
                    layer, query[span.rows], keys.index_select(0, slots), values.index_select(0, slots), mask
                )
                for span, (slots, mask) in zip(spans, masks[layer.window], strict=True)
            ]
            return torch.cat(parts)

        return attend

    def _spans(self, batch: Batch) -> list[_Span]:
        tables = torch.from_numpy(batch.block_tables).to(self._device, torch.long)
        size = self._block_size
        spans = []
        for table, (first, end) in zip(tables, pairwise(batch.row_starts.tolist()), strict=True):
            positions = torch.arange(int(batch.positions[end - 1]) + 1, device=self._device)
            slots = table[positions // size] * size + positions % size
            spans.append(_Span(slice(first, end), slots, positions[first - end :, None] - positions))
        return spans


def _visible(span: _Span, window: int | None) -> tuple[Tensor, Tensor]:
    """The slots that any row sees, and which row sees which."""
    rows, length = span.distances.shape
    window = window or length
    first = max(0, length - rows + 1 - window)
    distances = span.distances[:, first:]
    return span.slots[first:], (distances >= 0) & (distances < window)


def _attend(layer: AttentionLayer, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    query, keys, values = (states.transpose(0, 1) for states in (query, keys, values))
    if layer.softcap is None and layer.sinks is None:
        output = scaled_dot_product_attention(
            query[None], keys[None], values[None], mask, scale=layer.scale, enable_gqa=True
        )
        return output[0].transpose(0, 1)

    scores = (query.unflatten(0, (layer.kv_heads, -1)) @ keys[:, None].mT).float() * layer.scale
    if layer.softcap is not None:
        scores = torch.tanh(scores / layer.softcap) * layer.softcap
    scores = scores.masked_fill(~mask, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if layer.sinks is not None:
        total = torch.logaddexp(total, layer.sinks.float().view(layer.kv_heads, -1, 1, 1))
    output = (scores - total).exp().to(values.dtype) @ values[:, None]
    return output.flatten(0, 1).transpose(0, 1)
