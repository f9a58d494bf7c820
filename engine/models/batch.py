"""A pass's segments as flat arrays, the form that every runner's kernels read."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from formwork.engine.protocols import Segment

Indexes = NDArray[np.int32]


class Batch(NamedTuple):
    """A row is one token of the pass."""

    tokens: Indexes
    positions: Indexes
    slots: Indexes
    """Where each row's KV goes: its block times the block size, plus its place in the block."""
    logit_rows: Indexes
    row_starts: Indexes
    """Segment `s` has the rows from `row_starts[s]` up to `row_starts[s + 1]`."""
    block_tables: Indexes
    """One line of blocks for each segment, padded with zeros."""


def pack(segments: Sequence[Segment], block_size: int) -> Batch:
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    logit_rows: list[int] = []
    row_starts = [0]
    tables = np.zeros((len(segments), max(len(segment.blocks) for segment in segments)), np.int32)
    for table, segment in zip(tables, segments, strict=True):
        span = range(segment.start, segment.start + len(segment.tokens))
        logit_rows += [len(tokens) + offset for offset in segment.logit_offsets]
        tokens += segment.tokens
        positions += span
        slots += [segment.blocks[p // block_size] * block_size + p % block_size for p in span]
        row_starts.append(len(tokens))
        table[: len(segment.blocks)] = segment.blocks
    columns = (tokens, positions, slots, logit_rows, row_starts)
    return Batch._make([*(np.array(column, np.int32) for column in columns), tables])


def rope_positions(segment: Segment) -> Indexes:
    """Shape (3, tokens): each token's position on the axes of M-RoPE. Without images, all are its index."""
    start, end = segment.start, segment.start + len(segment.tokens)
    if segment.images is None or segment.images.rope_positions is None:
        return np.tile(np.arange(start, end, dtype=np.int32), (3, 1))
    prompt = segment.images.rope_positions.numpy()
    length = prompt.shape[1]
    later = np.arange(max(start, length), end) - length + prompt.max() + 1
    return np.hstack([prompt[:, start:end], np.tile(later, (3, 1))]).astype(np.int32)
