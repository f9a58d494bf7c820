"""Helpers that several quantization methods share, to unpack bits and expand scales."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from formwork.engine.weights.quantized import FP4_LEVELS, Float8Matrix, IntegerMatrix, Matrix, PermutedMatrix


def unpack(words: Tensor, bits: int) -> Tensor:
    """Unpacks each row of packed words into unsigned values of `bits` bits, lowest bit first."""
    data = words.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        return torch.stack([(data >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -1).flatten(-2)
    starts = torch.arange(data.shape[1] * 8 // bits, device=data.device) * bits
    low, high = (data[:, (starts + last) // 8].int() for last in (0, bits - 1))
    return (((low | high << 8) >> (starts % 8).int()) & (2**bits - 1)).to(torch.uint8)


def span(size: int, count: int, stated: Iterable[int] = ()) -> int:
    """Returns a quantized matrix's group size: how many of its rows or columns share a scale.

    Only the config's `stated` sizes can tell when the last group is short.
    """
    for candidate in (*stated, size // count):
        if candidate > 0 and -(-size // candidate) == count:
            return candidate
    raise ValueError(f"{count} scales for {size} weights")


def by_row(grid: Tensor, rows: int, stated: Iterable[int] = ()) -> Tensor:
    """Expands a quantized matrix's scales or zero points to one line for each row, as [rows, groups]."""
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


def nvfp4_matrix(packed: Tensor, scales: Tensor) -> Float8Matrix:
    """Decodes NVFP4 to FP8, which holds each value exactly. It has two values a byte, low bits first."""
    levels = torch.tensor(FP4_LEVELS, device=packed.device).to(torch.float8_e4m3fn).view(torch.uint8)
    values = levels[unpack(packed, 4).int()].view(torch.float8_e4m3fn)
    return float8_matrix(values, scales, (), ())


def in_group_order(matrix: IntegerMatrix, groups: Tensor | None) -> Matrix:
    """Sorts a quantized matrix's columns by their groups, for GPTQ's activation order."""
    if groups is None or (groups < 0).all():
        return matrix
    in_order, inputs = groups.long().sort(stable=True)
    if not torch.equal(in_order, torch.arange(matrix.shape[1], device=groups.device) // matrix.group_size):
        raise ValueError("groups of unequal size")
    if torch.equal(in_order, groups.long()):
        return matrix
    return PermutedMatrix(replace(matrix, values=matrix.values.index_select(1, inputs)), inputs)
