"""A pass's inputs, in one device buffer whose addresses never change, as a CUDA graph requires."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from formwork.engine.gpu.transfer import staged
from formwork.engine.models.batch import Batch, Indexes
from formwork.engine.models.layers import StatefulLayers

_SPLIT_STEP = 128
"""Splits are a multiple of this many keys, so that each is worth its merge."""
_MOST_SPLITS = 32
_PARTIAL_RESULTS = 4096
"""Tokens times splits, which bounds the memory for results that await their merge."""


class Tile(NamedTuple):
    first_token: int
    tokens: int
    position: int
    """Of its first token."""
    table: int
    """Where its sequence's blocks start in `tables`."""
    split: int


class Tiling(NamedTuple):
    tokens: int
    """The most in a tile."""
    full_load: int
    """The number of tiles that keeps the whole device busy."""


def max_splits(padded_tokens: int) -> int:
    return max(1, min(_MOST_SPLITS, _PARTIAL_RESULTS // padded_tokens))


class PassBuffers:
    """`header` holds the number of tiles, the keys in a split, and `max_splits`. The rest follow `Batch`."""

    def __init__(
        self, layers: StatefulLayers, device: torch.device, max_tokens: int, max_blocks: int, tiling: Tiling
    ) -> None:
        """`max_blocks` bounds a pass's sequences times the longest block table."""
        self._tile_tokens, self.full_load = tiling
        self._layers = layers
        pools, window = 1 + len(layers.windows), layers.convolution_window
        tile_entries = (max_tokens + self.full_load) * len(Tile._fields)
        sizes = [3, *[max_tokens] * 5, tile_entries, max_tokens * window, *[max_tokens] * pools]
        # Triton compiles a kernel anew for a pointer that is not aligned.
        self._starts = list(
            accumulate((-(-size // 4) * 4 for size in [*sizes, max_blocks * pools]), initial=0)
        )
        self._buffer = torch.zeros(self._starts[-1], dtype=torch.int32, device=device)
        sections = [self._buffer[start:end] for start, end in pairwise(self._starts)]
        self.header, self.tokens, self.positions, self.rope_positions, self.adapters = sections[:5]
        self.logit_rows, self.tiles, window_slots, *self.slots, self.tables = sections[5:]
        self.window_slots = window_slots[: max_tokens * window].view(max_tokens, window)

    def clear(self, padded_tokens: int) -> None:
        """Make the pass all padding, which touches no cache."""
        self._upload([(0, _SPLIT_STEP, max_splits(padded_tokens))], ())

    def load(self, batch: Batch, padded_tokens: int, sampled: Tensor | None = None) -> None:
        """`sampled` has the tokens that the batch's placeholders stand for: see `AheadRunner`."""
        if batch.tables.size > len(self.tables):
            raise MemoryError("The pass holds more sequences than its block tables have room for")
        splits, window = max_splits(padded_tokens), self._layers.convolution_window
        tiles, split_keys = self._cut(batch, splits)
        rows = (batch.tokens, batch.positions, batch.rope_positions[0], batch.adapters, batch.logit_rows)
        window_slots = batch.window_slots(self._layers.pool(window), window)
        slots = map(batch.row_slots, range(len(self.slots)))
        sections = [(len(tiles), split_keys, splits), *rows, tiles.ravel(), window_slots.ravel(), *slots]
        self._upload(sections, batch.tables.ravel())
        if sampled is not None and batch.tokens.min() < 0:
            tokens = self.tokens[: len(batch.tokens)]
            chosen = sampled.index_select(0, (~tokens).clamp_(min=0)).clamp_(min=0)
            tokens.copy_(chosen.where(tokens < 0, tokens))

    def _cut(self, batch: Batch, splits: int) -> tuple[Indexes, int]:
        """Cut sequences into runs of tokens, and their contexts into enough splits for a full load.

        Each line of the result is a `Tile`.
        """
        starts, ends = batch.row_starts[:-1], batch.row_starts[1:]
        segments, runs = _enumerate(-((starts - ends) // self._tile_tokens))
        firsts = starts[segments] + runs * self._tile_tokens
        tokens, positions = np.minimum(ends[segments] - firsts, self._tile_tokens), batch.positions[firsts]
        contexts = positions + tokens
        shortest = max(-(-int(contexts.sum()) // self.full_load), -(-int(contexts.max()) // splits))
        split_keys = -(-shortest // _SPLIT_STEP) * _SPLIT_STEP
        owners, split = _enumerate(-(-contexts // split_keys))
        columns = (column[owners] for column in (firsts, tokens, positions, segments * batch.tables[0].size))
        return np.stack([*columns, split], 1), split_keys

    def _upload(self, sections: list, tables: Indexes | tuple[()]) -> None:
        """One copy, which ends where the block tables do."""
        first_slot, first_table = self._starts[-3 - len(self.slots)], self._starts[-2]
        host = np.zeros(first_table + len(tables), np.int32)
        host[first_slot:first_table] = -1  # The slot of padding.
        host[first_table:] = tables
        for start, section in zip(self._starts, sections, strict=False):
            host[start : start + len(section)] = section
        self._buffer[: len(host)].copy_(staged(host, self._buffer.device), non_blocking=True)


def _enumerate(counts: Indexes) -> tuple[Indexes, Indexes]:
    """For so many items of each owner: every item's owner, and its number within that owner's."""
    owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return owners, np.arange(len(owners), dtype=np.int32) - (counts.cumsum(dtype=np.int32) - counts)[owners]
