"""A pass's segments as flat arrays."""

from collections.abc import Sequence
from itertools import chain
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


def pack(segments: Sequence[Segment], block_size: int) -> Batch:
    lengths = [len(segment.tokens) for segment in segments]
    row_starts = np.cumsum([0, *lengths], dtype=np.int32)
    row_segments = np.repeat(np.arange(len(segments), dtype=np.int32), lengths)
    shifts = np.array([segment.start for segment in segments], np.int32) - row_starts[:-1]
    positions = np.arange(len(row_segments), dtype=np.int32) + shifts[row_segments]
    rotated = np.tile(positions, (3, 1))
    logit_rows: list[int] = []
    width = max(len(blocks) for segment in segments for blocks in (segment.blocks, *segment.window_blocks))
    tables = np.zeros((len(segments), width, 1 + len(segments[0].window_blocks)), np.int32)
    for segment, first, table in zip(segments, row_starts.tolist(), tables, strict=False):
        logit_rows += [first + offset for offset in segment.logit_offsets]
        for pool, blocks in enumerate((segment.blocks, *segment.window_blocks)):
            table[: len(blocks), pool] = blocks
        if segment.images:
            rotated[:, first : first + len(segment.tokens)] = rope_positions(segment)
    return Batch(
        segments=segments,
        block_size=block_size,
        tokens=np.fromiter(chain.from_iterable(segment.tokens for segment in segments), np.int32),
        positions=positions,
        rope_positions=rotated,
        row_segments=row_segments,
        logit_rows=np.array(logit_rows, np.int32),
        row_starts=row_starts,
        tables=tables,
    )


def rope_positions(segment: Segment) -> Indexes:
    """Shape (3, tokens): each token's position on the axes of M-RoPE. Without images, all are its index."""
    start, end = segment.start, segment.start + len(segment.tokens)
    if segment.images is None or segment.images.rope_positions is None:
        return np.tile(np.arange(start, end, dtype=np.int32), (3, 1))
    prompt = segment.images.rope_positions.numpy()
    length = prompt.shape[1]
    later = np.arange(max(start, length), end) - length + prompt.max() + 1
    return np.hstack([prompt[:, start:end], np.tile(later, (3, 1))]).astype(np.int32)
