"""A pass's inputs, in one device buffer whose addresses never change, as a CUDA graph requires."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch

from formwork.engine.gpu.transfer import staged
from formwork.engine.models.batch import Batch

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


def max_splits(padded_tokens: int) -> int:
    return max(1, min(_MOST_SPLITS, _PARTIAL_RESULTS // padded_tokens))


class PassBuffers:
    """`header` holds the number of tiles, the keys in a split, and `max_splits`."""

    def __init__(
        self, device: torch.device, max_tokens: int, max_table_entries: int, tile_tokens: int, full_load: int
    ) -> None:
        """`full_load` is the number of tiles that keeps the whole device busy."""
        self.full_load = full_load
        self._tile_tokens = tile_tokens
        max_tiles = max_tokens + full_load
        sizes = [3, *[max_tokens] * 4, max_tiles * len(Tile._fields), max_table_entries]
        # Triton compiles a kernel anew for a pointer that is not aligned.
        self._starts = list(accumulate((-(-size // 4) * 4 for size in sizes), initial=0))
        self._buffer = torch.zeros(self._starts[-1], dtype=torch.int32, device=device)
        self.header, self.tokens, self.positions, self.slots, self.logit_rows, self.tiles, self.tables = (
            self._buffer[start:end] for start, end in pairwise(self._starts)
        )

    def clear(self, padded_tokens: int) -> None:
        """Make the pass all padding, which touches no cache."""
        self._upload([(0, _SPLIT_STEP, max_splits(padded_tokens)), (), (), (), (), (), ()])

    def load(self, batch: Batch, padded_tokens: int) -> None:
        if batch.block_tables.size > len(self.tables):
            raise MemoryError("The pass holds more sequences than its block tables have room for")
        splits = max_splits(padded_tokens)
        tiles, split_keys = self._cut(batch, splits)
        rows = (batch.tokens, batch.positions, batch.slots, batch.logit_rows)
        self._upload([(len(tiles), split_keys, splits), *rows, np.ravel(tiles), batch.block_tables.ravel()])

    def _cut(self, batch: Batch, splits: int) -> tuple[list[Tile], int]:
        """Cut sequences into runs of tokens, and their contexts into enough splits for a full load."""
        positions, width = batch.positions.tolist(), batch.block_tables.shape[1]
        runs = [
            (first, min(self._tile_tokens, end - first), positions[first], segment * width)
            for segment, (start, end) in enumerate(pairwise(batch.row_starts.tolist()))
            for first in range(start, end, self._tile_tokens)
        ]
        contexts = [position + tokens for _, tokens, position, _ in runs]
        shortest = max(-(-sum(contexts) // self.full_load), -(-max(contexts) // splits))
        split_keys = -(-shortest // _SPLIT_STEP) * _SPLIT_STEP
        tiles = [
            Tile(*run, split)
            for run, context in zip(runs, contexts, strict=True)
            for split in range(-(-context // split_keys))
        ]
        return tiles, split_keys

    def _upload(self, sections: list) -> None:
        """One copy, which ends where the block tables do."""
        host = np.zeros(self._starts[-2] + len(sections[-1]), np.int32)
        host[self._starts[3] : self._starts[4]] = -1  # The slot of padding.
        for start, section in zip(self._starts, sections, strict=False):
            host[start : start + len(section)] = section
        self._buffer[: len(host)].copy_(staged(host, self._buffer.device), non_blocking=True)
