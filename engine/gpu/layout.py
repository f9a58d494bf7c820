"""A forward pass's inputs, in one GPU buffer whose addresses never change, as a CUDA graph requires."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from formwork.engine.gpu.transfer import staged
from formwork.engine.models.batch import Batch, Indexes
from formwork.engine.models.layers import StatefulLayers

_SPLIT_STEP = 128
"""The granularity, in keys, of split-KV attention, so that each split is worth merging."""
MOST_SPLITS = 64
"""The most parts into which split-KV attention cuts one context, as they are merged in turn."""


class Tile(NamedTuple):
    first_token: int
    tokens: int
    position: int
    """The position in its sequence of an attention tile's first token."""
    table: int
    """The index at which an attention tile's sequence has its block table, in the joined `tables`."""
    split: int


class Tiling(NamedTuple):
    tokens: int
    """The most tokens in one attention tile."""
    full_load: int
    """The number of attention tiles that keeps the whole GPU busy."""


class PassBuffers:
    """A pass's inputs, at fixed addresses on the device.

    `header` holds the number of tiles and the keys in a split. Most of the rest follow `Batch`.

    Token `t` has a partial result for each of its splits, from `partial_starts[t]` up to
    `partial_starts[t + 1]`. A token whose context is not split has none.
    """

    def __init__(
        self, layers: StatefulLayers, device: torch.device, max_tokens: int, max_blocks: int, tiling: Tiling
    ) -> None:
        """Allocates a forward pass's input buffers. `max_blocks` bounds its block tables' total length."""
        self._tile_tokens, self.full_load = tiling
        self._layers = layers
        pools, window = 1 + len(layers.windows), layers.convolution_window
        tile_entries = (max_tokens + self.full_load) * len(Tile._fields)
        sizes = [2, *[max_tokens] * 5, max_tokens + 1, tile_entries, max_tokens * window]
        sizes += [max_tokens] * pools
        # Triton compiles a kernel anew for a pointer that is not aligned.
        self._starts = list(
            accumulate((-(-size // 4) * 4 for size in [*sizes, max_blocks * pools]), initial=0)
        )
        self._buffer = torch.zeros(self._starts[-1], dtype=torch.int32, device=device)
        sections = [self._buffer[start:end] for start, end in pairwise(self._starts)]
        self.header, self.tokens, self.positions, self.rope_positions, self.adapters = sections[:5]
        self.logit_rows, self.partial_starts, self.tiles, window_slots, *self.slots, self.tables = sections[
            5:
        ]
        self.window_slots = window_slots[: max_tokens * window].view(max_tokens, window)

    def most_partials(self, tokens: int) -> int:
        """Returns the most partial results that split-KV attention can give in a pass of so many tokens.

        A split context is longer than a split, so split runs make fewer than two full loads of tiles.
        """
        return min(tokens * MOST_SPLITS, 2 * self.full_load * self._tile_tokens)

    def clear(self) -> None:
        """Fills the GPU's input buffers with padding, so that a pass on them touches no cache."""
        self._upload([(0, _SPLIT_STEP)], ())

    def load(self, batch: Batch, sampled: Tensor | None = None) -> None:
        """Uploads a batch to the input buffers. `sampled` has the tokens that its placeholders stand for."""
        if batch.tables.size > len(self.tables):
            raise MemoryError("The pass holds more sequences than its block tables have room for")
        window = self._layers.convolution_window
        tiles, split_keys, partial_starts = self._cut(batch)
        rows = (batch.tokens, batch.positions, batch.rope_positions[0], batch.adapters, batch.logit_rows)
        window_slots = batch.window_slots(self._layers.pool(window), window)
        slots = map(batch.row_slots, range(len(self.slots)))
        sections = [(len(tiles), split_keys), *rows, partial_starts, tiles.ravel(), window_slots.ravel()]
        self._upload([*sections, *slots], batch.tables.ravel())
        if sampled is not None and batch.tokens.min() < 0:
            tokens = self.tokens[: len(batch.tokens)]
            chosen = sampled.index_select(0, (~tokens).clamp_(min=0)).clamp_(min=0)
            tokens.copy_(chosen.where(tokens < 0, tokens))

    def _cut(self, batch: Batch) -> tuple[Indexes, int, Indexes]:
        """Cuts a batch's attention into tiles of tokens, and splits contexts enough to keep the GPU busy.

        Returns a line for each `Tile`, the keys in a split, and `partial_starts`.
        """
        starts, ends = batch.row_starts[:-1], batch.row_starts[1:]
        segments, runs = _enumerate(-((starts - ends) // self._tile_tokens))
        firsts = starts[segments] + runs * self._tile_tokens
        tokens, positions = np.minimum(ends[segments] - firsts, self._tile_tokens), batch.positions[firsts]
        contexts = positions + tokens
        shortest = max(-(-int(contexts.sum()) // self.full_load), -(-int(contexts.max()) // MOST_SPLITS))
        split_keys = -(-shortest // _SPLIT_STEP) * _SPLIT_STEP
        splits = -(-contexts // split_keys)
        owners, split = _enumerate(splits)
        tables = batch.table_starts[segments] * batch.tables.shape[1]
        tiles = np.stack([*(column[owners] for column in (firsts, tokens, positions, tables)), split], 1)
        # The longest go first, so that the card does not end up waiting for one of them.
        order = np.argsort(-np.minimum(contexts[owners] - split * split_keys, split_keys), kind="stable")
        partials = np.repeat(np.where(splits > 1, splits, 0), tokens)
        return tiles[order], split_keys, np.insert(partials.cumsum(dtype=np.int32), 0, 0)

    def _upload(self, sections: list, tables: Indexes | tuple[()]) -> None:
        """Copies a pass's inputs to the device in one transfer, which ends where the block tables do."""
        first_slot, first_table = self._starts[-3 - len(self.slots)], self._starts[-2]
        host = np.zeros(first_table + len(tables), np.int32)
        host[first_slot:first_table] = -1  # The slot of padding.
        host[first_table:] = tables
        for start, section in zip(self._starts, sections, strict=False):
            host[start : start + len(section)] = section
        self._buffer[: len(host)].copy_(staged(host, self._buffer.device), non_blocking=True)


def _enumerate(counts: Indexes) -> tuple[Indexes, Indexes]:
    """Expands an array of counts into two: for each counted item, its group and its index in the group."""
    owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return owners, np.arange(len(owners), dtype=np.int32) - (counts.cumsum(dtype=np.int32) - counts)[owners]
