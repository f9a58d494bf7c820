"""Runs attention through a library such as FlashInfer, which reads Formwork's paged KV cache."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from formwork.engine.gpu.attention import TritonAttention
from formwork.engine.models.batch import Batch, Indexes
from formwork.engine.models.layers import AttentionLayer, StatefulLayers

LONG_PROMPT_TOKENS = 512
"""The fewest tokens of a pass that uses an attention library. So large a pass needs no CUDA graph.

With these, it needs no CUDA graph to be fast.
"""
_DIMS = (64, 128, 256)


class Pages(NamedTuple):
    """A pass's KV pages, as attention libraries take them. A segment's queries are at its last keys."""

    row_starts: Indexes
    tables: Indexes
    """Each segment's KV pages, of shape (segments, pages), padded."""
    lengths: Indexes
    """How many keys each sequence has in its KV pages."""
    page_size: int


Planned = Callable[[Tensor, Tensor, Tensor], Tensor]
"""A planned attention call.

It takes queries, and keys and values of shape (pages, page size, KV heads, dim).
"""


class Library(Protocol):
    name: str

    def plan(self, kind: AttentionLayer, pages: Pages) -> Planned:
        """Plans a library's attention for a pass. The plan serves all layers of the kind, until the next."""


def has_long_prompt(batch: Batch) -> bool:
    return len(batch.tokens) >= LONG_PROMPT_TOKENS and np.diff(batch.row_starts).max() >= LONG_PROMPT_TOKENS


def layer_kind(layer: AttentionLayer) -> AttentionLayer | None:
    """Returns a key that is equal for attention layers which can share one plan of an attention library.

    None if only Formwork's own kernels can run the layer.
    """
    return (
        replace(layer, cache=0, stores_kv=False) if layer.sinks is None and layer.key_dim in _DIMS else None
    )


def find_pages(batch: Batch, pool: int, window: int | None) -> Pages:
    """Lists a batch's KV pages for an attention library, without those behind the sliding window."""
    size, starts = batch.block_size, batch.positions[batch.row_starts[:-1]]
    skipped = np.maximum(starts + 1 - window, 0) // size if window else np.zeros_like(starts)
    lengths = starts + np.diff(batch.row_starts) - skipped * size
    lines = (batch.table_starts[:-1] + skipped)[:, None] + np.arange(-(-lengths.max() // size))
    tables = batch.tables[np.minimum(lines, batch.table_starts[1:, None] - 1), pool]
    return Pages(batch.row_starts, tables, lengths, size)


def as_pages(cache: Tensor, layer: AttentionLayer, page_size: int) -> Sequence[Tensor]:
    """Views a layer's KV cache, without its spare row, as the key and value pages of a library."""
    return cache[:-1].view(-1, page_size, 2, layer.kv_heads, layer.key_dim).unbind(2)


class LibraryAttention:
    """One forward pass's attention through a library such as FlashInfer.

    The other layers fall back on `own`, the Triton kernels, which must be loaded with the same pass.
    """

    def __init__(
        self,
        library: Library,
        own: TritonAttention,
        layers: StatefulLayers,
        caches: Sequence[Tensor],
        batch: Batch,
    ) -> None:
        self._own, self._caches, self._page_size = own, caches, batch.block_size
        self._plans = {
            kind: library.plan(kind, find_pages(batch, layers.pool(kind.window), kind.window))
            for kind in set(map(layer_kind, layers.attention))
            if kind
        }

    def __call__(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if not (kind := layer_kind(layer)):
            return self._own(layer, query, key, value)
        self._own.store(layer, key, value)
        cache = self._caches[layer.cache]
        return self._plans[kind](query.to(cache.dtype).contiguous(), *as_pages(cache, layer, self._page_size))
