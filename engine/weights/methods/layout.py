"""Bit packing and grids of scales, which several methods share."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from formwork.engine.weights.quantized import Float8Matrix, IntegerMatrix, Matrix, PermutedMatrix


def unpack(words: Tensor, bits: int) -> Tensor:
    """Reads each row as a stream of unsigned values, lowest bit first."""
    data = words.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        return torch.stack([(data >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -1).flatten(-2)
    stream = np.unpackbits(data.numpy(), axis=-1, bitorder="little")
    values = stream[:, : stream.shape[1] // bits * bits].reshape(len(stream), -1, bits)
    return torch.from_numpy(np.packbits(values, axis=-1, bitorder="little")[..., 0])


def span(size: int, count: int, stated: Iterable[int] = ()) -> int:
    """How many rows or columns share a scale. Only the config can tell when the last group is short."""
    for candidate in (*stated, size // count):
        if candidate > 0 and -(-size // candidate) == count:
            return candidate
    raise ValueError(f"{count} scales for {size} weights")


def by_row(grid: Tensor, rows: int, stated: Iterable[int] = ()) -> Tensor:
    """Scales or zero points by tensor, channel, group or block, as [rows, groups]."""
    grid = grid if grid.ndim == 2 else grid.reshape(-1, 1)
    return grid.repeat_interleave(span(rows, len(grid), stated), 0)[:rows]


def float8_matrix(
    values: Tensor, scales: Tensor, heights: Iterable[int], widths: Iterable[int]
) -> Float8Matrix:
    if not values.is_floating_point() or values.itemsize != 1:
        raise ValueError(f"values of type {values.dtype}")
    # Scales in bytes are powers of two.
    scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
    scales = by_row(scales.float(), len(values), heights)
    return Float8Matrix(values, scales, span(values.shape[1], scales.shape[1], widths))


def in_group_order(matrix: IntegerMatrix, groups: Tensor | None) -> Matrix:
    """With activation order, `groups` names each input's group, and the columns are sorted by it."""
    if groups is None or (groups < 0).all():
        return matrix
    in_order, inputs = groups.long().sort(stable=True)
    if not torch.equal(in_order, torch.arange(matrix.shape[1]) // matrix.group_size):
        raise ValueError("groups of unequal size")
    if torch.equal(in_order, groups.long()):
        return matrix
    return PermutedMatrix(replace(matrix, values=matrix.values.index_select(1, inputs)), inputs)
