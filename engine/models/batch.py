"""A pass's segments as flat arrays."""

from collections.abc import Sequence
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from formwork.engine.protocols import Segment

Indexes = NDArray[np.int32]


class Batch(NamedTuple):
    """A row is one token of the pass. Pool 0 is the main one, and the others are `RunnerInfo.windows`."""

    segments: Sequence[Segment]
    block_size: int
    tokens: Indexes
    positions: Indexes
    rope_positions: Indexes
    """Shape (3, rows). See `rope_positions`."""
    row_segments: Indexes
    logit_rows: Indexes
    row_starts: Indexes
    """Segment `s` has the rows from `row_starts[s]` up to `row_starts[s + 1]`."""
    tables: Indexes
    """The block tables, of shape (segments, blocks, pools), padded with zeros."""

    @property
    def adapters(self) -> Indexes:
        """Each row's adapter, or -1 for the base model."""
        adapters = [-1 if segment.adapter is None else segment.adapter for segment in self.segments]
        return np.array(adapters, np.int32)[self.row_segments]

    def slots(self, pool: int, segments: Indexes | int, positions: Indexes) -> Indexes:
        """Where positions live in a pool: the block times the block size, plus the place in the block."""
        blocks, places = np.divmod(positions, self.block_size)
        return self.tables[segments, blocks, pool] * self.block_size + places

    def row_slots(self, pool: int) -> Indexes:
        return self.slots(pool, self.row_segments, self.positions)

    def window_slots(self, pool: int, window: int) -> Indexes:
        """Shape (rows, window): the slots of each row's window, its own last. -1 lies before the start."""
        positions = self.positions[:, None] + np.arange(1 - window, 1, dtype=np.int32)
        slots = self.slots(pool, self.row_segments[:, None], positions.clip(0))
        return np.where(positions < 0, -1, slots)


class BlockTables:
    """Keeps the last pass's block tables as one array, so that the next need add only the new blocks."""

    def __init__(self) -> None:
        self._array = np.zeros((0, 0, 0), np.int32)
        self._segments: Sequence[Segment] = ()
        """Holds the lists, so that no other can take the id of one."""
        self._rows: dict[tuple[int, ...], int] = {}
        self._lengths = np.zeros((0, 0), np.intp)

    def update(self, segments: Sequence[Segment]) -> Indexes:
        """Shape (segments, blocks, pools), padded with zeros."""
        pools = [[segment.blocks for segment in segments]]
        pools += map(list, zip(*[segment.window_blocks for segment in segments], strict=True))
        lengths = np.array([list(map(len, pool)) for pool in pools]).T
        tables = np.zeros((len(segments), lengths.max(), len(pools)), np.int32)
        keys = list(zip(*(map(id, pool) for pool in pools), strict=True))
        earlier = np.array([self._rows.get(key, -1) for key in keys])
        known, copied = earlier >= 0, np.zeros_like(lengths)
        if known.any():
            width = min(tables.shape[1], self._array.shape[1])
            tables[known, :width] = self._array[earlier[known], :width]
            copied[known] = self._lengths[earlier[known]]
        for row, pool in np.argwhere(copied < lengths).tolist():
            blocks, first = pools[pool][row], copied[row, pool]
            tables[row, first : len(blocks), pool] = blocks[first:]
        self._array, self._segments, self._lengths = tables, segments, lengths
        self._rows = dict(zip(keys, range(len(keys)), strict=True))
        return tables


def pack(segments: Sequence[Segment], block_size: int, tables: BlockTables | None = None) -> Batch:
    tokens, starts, _, offsets, _, _, _, images = zip(*segments, strict=True)
    lengths = list(map(len, tokens))
    row_starts = np.cumsum([0, *lengths], dtype=np.int32)
    row_segments = np.repeat(np.arange(len(segments), dtype=np.int32), lengths)
    shifts = np.array(starts, np.int32) - row_starts[:-1]
    positions = np.arange(len(row_segments), dtype=np.int32) + shifts[row_segments]
    rotated = np.tile(positions, (3, 1))
    for index in compress(range(len(segments)), images):
        rotated[:, row_starts[index] : row_starts[index + 1]] = rope_positions(segments[index])
    logit_starts = np.repeat(row_starts[:-1], list(map(len, offsets)))
    return Batch(
        segments=segments,
        block_size=block_size,
        tokens=np.fromiter(chain.from_iterable(tokens), np.int32),
        positions=positions,
        rope_positions=rotated,
        row_segments=row_segments,
        logit_rows=logit_starts + np.fromiter(chain.from_iterable(offsets), np.int32),
        row_starts=row_starts,
        tables=(tables or BlockTables()).update(segments),
    )


def rope_positions(segment: Segment) -> Indexes:
    """Shape (3, tokens): each token's position on the axes of M-RoPE. Without images, all are its index."""
    start, end = segment.start, segment.end
    if segment.images is None or segment.images.rope_positions is None:
        return np.tile(np.arange(start, end, dtype=np.int32), (3, 1))
    prompt = segment.images.rope_positions.numpy()
    length = prompt.shape[1]
    later = np.arange(max(start, length), end) - length + prompt.max() + 1
    return np.hstack([prompt[:, start:end], np.tile(later, (3, 1))]).astype(np.int32)
