"""A pass's segments as flat arrays."""

from collections import deque
from collections.abc import Sequence
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from formwork.engine.protocols import Segment

Indexes = NDArray[np.int32]


class Batch(NamedTuple):
    """A pass's segments as flat arrays, with a row for each token.

    Pool 0 is the main one, and then the windows'.
    """

    segments: Sequence[Segment]
    block_size: int
    tokens: Indexes
    positions: Indexes
    rope_positions: Indexes
    """Each token's M-RoPE position, of shape (3, rows)."""
    row_segments: Indexes
    logit_rows: Indexes
    row_starts: Indexes
    """Each segment's first row. Segment `s` has the rows from `row_starts[s]` up to `row_starts[s + 1]`."""
    tables: Indexes
    """All segments' block tables, one after another, of shape (blocks, pools).

    A pool's shorter table ends in zeros.
    """
    table_starts: Indexes
    """Where each sequence's block table starts in `tables`, with one more entry for the end."""

    @property
    def adapters(self) -> Indexes:
        """Returns the index of each token's LoRA adapter, or -1 for the base model."""
        adapters = [-1 if segment.adapter is None else segment.adapter for segment in self.segments]
        return np.array(adapters, np.int32)[self.row_segments]

    def slots(self, pool: int, segments: Indexes | int, positions: Indexes) -> Indexes:
        """Returns the cache slots of positions in a pool: the block times its size, plus the place in it."""
        blocks, places = np.divmod(positions, self.block_size)
        return self.tables[self.table_starts[segments] + blocks, pool] * self.block_size + places

    def row_slots(self, pool: int) -> Indexes:
        return self.slots(pool, self.row_segments, self.positions)

    def window_slots(self, pool: int, window: int) -> Indexes:
        """Returns the cache slots of each token's last `window` positions, of shape (tokens, window)."""
        positions = self.positions[:, None] + np.arange(1 - window, 1, dtype=np.int32)
        slots = self.slots(pool, self.row_segments[:, None], positions.clip(0))
        return np.where(positions < 0, -1, slots)


class _Table(NamedTuple):
    lengths: tuple[int, ...]
    """The lengths of a sequence's block tables when they were last converted to `array`."""
    array: Indexes


class BlockTables:
    """Keeps recent block tables as arrays, so that the next pass need convert only the new blocks.

    They are those of the last two passes, since the halves of a batch may take turns.
    """

    def __init__(self) -> None:
        self._tables: deque[dict[tuple[int, ...], _Table]] = deque([{}, {}], 2)
        """The last two passes' block tables as arrays, by the ids of each sequence's lists of blocks."""
        self._segments: deque[Sequence[Segment]] = deque(maxlen=2)
        """The last two passes' segments, kept alive so that Python can't reuse their block lists' ids."""

    def update(self, segments: Sequence[Segment]) -> list[Indexes]:
        """Returns each segment's block table as an array of shape (blocks, pools)."""
        pools = [[segment.blocks for segment in segments]]
        pools += map(list, zip(*[segment.window_blocks for segment in segments], strict=True))
        keys = list(zip(*(map(id, pool) for pool in pools), strict=True))
        lengths = zip(*(map(len, pool) for pool in pools), strict=True)
        recent = self._tables[0] | self._tables[1]
        tables = [
            kept if kept and kept.lengths == now else _extended(kept, [pool[index] for pool in pools])
            for index, (kept, now) in enumerate(zip(map(recent.get, keys), lengths, strict=True))
        ]
        self._tables.append(dict(zip(keys, tables, strict=True)))
        self._segments.append(segments)
        return [table.array for table in tables]


def _extended(table: _Table | None, lists: list[list[int]]) -> _Table:
    lengths = tuple(map(len, lists))
    array = np.zeros((max(lengths), len(lists)), np.int32)
    if table:
        array[: len(table.array)] = table.array
    for pool, blocks in enumerate(lists):
        known = table.lengths[pool] if table else 0
        array[known : len(blocks), pool] = blocks[known:]
    return _Table(lengths, array)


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
    by_segment = (tables or BlockTables()).update(segments)
    return Batch(
        segments=segments,
        block_size=block_size,
        tokens=np.fromiter(chain.from_iterable(tokens), np.int32),
        positions=positions,
        rope_positions=rotated,
        row_segments=row_segments,
        logit_rows=logit_starts + np.fromiter(chain.from_iterable(offsets), np.int32),
        row_starts=row_starts,
        tables=np.concatenate(by_segment),
        table_starts=np.cumsum([0, *map(len, by_segment)], dtype=np.int32),
    )


def rope_positions(segment: Segment) -> Indexes:
    """Returns each token's position on the three axes of M-RoPE, of shape (3, tokens).

    Without images, all are its index.
    """
    start, end = segment.start, segment.end
    if segment.images is None or segment.images.rope_positions is None:
        return np.tile(np.arange(start, end, dtype=np.int32), (3, 1))
    prompt = segment.images.rope_positions.numpy()
    length = prompt.shape[1]
    later = np.arange(max(start, length), end) - length + prompt.max() + 1
    return np.hstack([prompt[:, start:end], np.tile(later, (3, 1))]).astype(np.int32)
