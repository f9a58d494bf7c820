"""Packs a checkpoint's matrices on the device, a few rows at a time."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from formwork.engine.gpu.packed.codes import Rows, read_exactly, round_rows
from formwork.engine.gpu.packed.matrix import STEP, Format, PackedMatrix, join
from formwork.engine.weights.quantized import ConcatenatedMatrix, Matrix, PermutedMatrix, dense

_WEIGHTS_AT_ONCE = 1 << 24


def pack(
    matrix: Matrix, device: torch.device, dtype: torch.dtype, precision: str | None = None
) -> PackedMatrix | None:
    """A quantized matrix keeps its values if a format holds them. Others are rounded, or else give None."""
    if isinstance(matrix, ConcatenatedMatrix):
        return join_all(pack(part, device, dtype, precision) for part in matrix.parts)
    if isinstance(matrix, PermutedMatrix):
        stored = pack(matrix.stored, device, dtype, precision)
        return None if stored is None else replace(stored, order=matrix.inputs.to(device))

    def pack_rows(part: Matrix) -> PackedMatrix | None:
        rows = read_exactly(part, device)
        if rows is None and precision:
            rows = round_rows(dense(part).to(device).float(), precision)
        return None if rows is None else _pack_rows(rows, inputs, dtype)

    outputs, inputs = matrix.shape
    step = max(1, _WEIGHTS_AT_ONCE // inputs)
    return join_all(pack_rows(matrix[first : first + step]) for first in range(0, outputs, step))


def pack_plain(weights: Tensor) -> PackedMatrix:
    """A view of the weights, unless they need padding or lie in another order."""
    inputs = weights.shape[-1]
    codes = pad(weights, (0, -inputs % STEP)) if inputs % STEP else weights
    return PackedMatrix(Format("plain", 8 * weights.itemsize), inputs, codes.contiguous().flatten(0, -2))


def join_all(parts: Iterable[PackedMatrix | None]) -> PackedMatrix | None:
    """None as soon as a part is missing, or of another format than the first."""
    kept: list[PackedMatrix] = []
    for part in parts:
        if part is None or (kept and not kept[0].joins(part)):
            return None
        kept.append(part)
    return join(kept)


def _pack_rows(rows: Rows, inputs: int, dtype: torch.dtype) -> PackedMatrix:
    width = inputs + -inputs % STEP
    codes = pad(rows.codes, (0, width - rows.codes.shape[1]))
    if rows.format.bits == 4:
        codes = _pack_bits(codes, 4)
    elif rows.format.bits == 6:
        codes = torch.cat([_pack_bits(codes & 15, 4), _pack_bits(codes >> 4, 2)], 1)
    scales, minimums = (
        None if each is None else _narrow(pad(each, (0, width // rows.format.group - each.shape[1])), dtype)
        for each in (rows.scales, rows.minimums)
    )
    return PackedMatrix(rows.format, inputs, codes.contiguous(), scales, minimums)


def _pack_bits(codes: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)
    return (codes.unflatten(1, (-1, len(shifts))) << shifts).sum(-1, dtype=torch.uint8)


def _narrow(factors: Tensor, dtype: torch.dtype) -> Tensor:
    """float16, if that moves no row by more than rounding its largest weight to 16 bits would."""
    halves = factors.half()
    holds = ((halves - factors).abs().amax(1) <= factors.abs().amax(1) * 2**-10).all()
    return (halves if dtype.itemsize == 2 and holds else factors).contiguous()
