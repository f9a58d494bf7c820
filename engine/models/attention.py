"""Paged attention in plain torch, for any device."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from formwork.engine.models import fp8_cache
from formwork.engine.models.batch import Batch
from formwork.engine.models.device import on_device
from formwork.engine.models.layers import AttentionLayer, StatefulLayers
from formwork.engine.protocols import Segment


class _View(NamedTuple):
    """The KV cache slots that one sequence attends to in a pass, for the layers with one window length."""

    rows: slice
    slots: Tensor
    visible: Tensor
    """The attention mask: which KV slots each of a sequence's new tokens may see, as (rows, slots)."""


class TorchAttention:
    """One pass's paged attention in plain torch.

    A cache has a row for each slot: its keys, then its values.
    """

    def __init__(self, layers: StatefulLayers, caches: Sequence[Tensor], batch: Batch) -> None:
        self._caches = caches
        self._new_slots: dict[int | None, Tensor] = {}
        self._views: dict[int | None, list[_View]] = {}
        for layer in layers.attention:
            if layer.window not in self._views:
                pool, device = layers.pool(layer.window), caches[layer.cache].device
                self._new_slots[layer.window] = on_device(batch.row_slots(pool), device)
                view = partial(_view, batch, pool, layer.window, device)
                self._views[layer.window] = [view(index) for index in range(len(batch.segments))]

    def __call__(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        cache = self._caches[layer.cache]
        in_fp8 = cache.dtype == fp8_cache.FP8_CACHE
        dtype = value.dtype if in_fp8 else cache.dtype
        if layer.stores_kv:
            entries = fp8_cache.encode(layer, key, value) if in_fp8 else _joined(key, value).to(dtype)
            cache.index_copy_(0, self._new_slots[layer.window], entries)
        parts = []
        for rows, slots, visible in self._views[layer.window]:
            seen = cache.index_select(0, slots)
            heads = fp8_cache.decode(layer, seen, dtype) if in_fp8 else _parted(layer, seen)
            parts.append(_attend(layer, visible, query[rows].to(dtype), *heads))
        return torch.cat(parts)


def _joined(key: Tensor, value: Tensor) -> Tensor:
    return torch.cat([key.flatten(1), value.flatten(1)], 1)


def _parted(layer: AttentionLayer, entries: Tensor) -> list[Tensor]:
    parts = entries.tensor_split([layer.kv_heads * layer.key_dim], 1)
    return [states.unflatten(1, (layer.kv_heads, -1)) for states in parts]


def looks_ahead(segment: Segment) -> bool:
    """Whether a sequence's tokens in this pass include an image with bidirectional attention."""
    return bool(segment.images and segment.images.bidirectional and segment.image_spans)


def _view(batch: Batch, pool: int, window: int | None, device: torch.device, index: int) -> _View:
    segment = batch.segments[index]
    start, end = segment.start, segment.end
    queries = np.arange(start, end)
    keys = np.arange(max(0, start + 1 - (window or end)), end, dtype=np.int32)
    last_seen = queries.copy()
    if (images := segment.images) and images.bidirectional and (window or images.bidirectional != "sliding"):
        for span in images.spans:
            last_seen[(queries >= span.start) & (queries < span.end)] = span.end - 1
    visible = (keys <= last_seen[:, None]) & (keys > queries[:, None] - (window or end))
    slots = on_device(batch.slots(pool, index, keys), device)
    return _View(slice(*batch.row_starts[index : index + 2]), slots, torch.from_numpy(visible).to(device))


def _attend(layer: AttentionLayer, mask: Tensor, *states: Tensor) -> Tensor:
    query, keys, values = (each.transpose(0, 1) for each in states)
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
