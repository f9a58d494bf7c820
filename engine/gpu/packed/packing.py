"""Quantizes and packs a checkpoint's weight matrices on the GPU, a few rows at a time.

Codes of 4 bits lie in the order in which the tensor cores take weights. There a thread holds pairs of
neighbouring inputs, so a 32-bit word has four pairs that lie 16 inputs apart. Of each 64 inputs, input
`16 * pair + 8 * half + 2 * thread + side` is in word `2 * thread + half`. Of 6-bit codes, a row has all low
nibbles in that order, and then the top two bits in words of 16 bits.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from formwork.engine.gpu.packed.codes import Rows, read_exactly, round_rows
from formwork.engine.gpu.packed.matrix import FP4_PLACES, STEP, Format, PackedMatrix, join
from formwork.engine.gpu.packed.pairs import scale_exponent
from formwork.engine.gpu.packed.scaled import fp8_scales
from formwork.engine.weights.quantized import ConcatenatedMatrix, Matrix, PermutedMatrix, dense

_WEIGHTS_AT_ONCE = 1 << 24


def pack(
    matrix: Matrix, device: torch.device, dtype: torch.dtype, precision: str | None = None
) -> PackedMatrix | None:
    """Packs a matrix for the GPU. A quantized one keeps its values if a format holds them.

    Others are rounded to `precision`, or else give None.
    """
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
    step = max(1, _WEIGHTS_AT_ONCE // inputs // STEP) * STEP  # No block of scales is cut.
    return join_all(pack_rows(matrix[first : first + step]) for first in range(0, outputs, step))


def pack_plain(weights: Tensor) -> PackedMatrix:
    """Wraps unquantized weights as a `PackedMatrix`.

    They are copied only if they need padding or reordering.
    """
    inputs = weights.shape[-1]
    codes = pad(weights, (0, -inputs % STEP)) if inputs % STEP else weights
    return PackedMatrix(Format("plain", 8 * weights.itemsize), inputs, codes.contiguous().flatten(0, -2))


def join_all(parts: Iterable[PackedMatrix | None]) -> PackedMatrix | None:
    """Joins packed matrices row-wise, or returns None as soon as one is missing or has another format."""
    kept: list[PackedMatrix] = []
    for part in parts:
        if part is None or (kept and not kept[0].joins(part)):
            return None
        kept.append(part)
    return join(kept)


def _pack_rows(rows: Rows, inputs: int, dtype: torch.dtype) -> PackedMatrix:
    form, width = rows.format, inputs + -inputs % STEP
    codes = _pack_codes(pad(rows.codes, (0, width - rows.codes.shape[1])), form)
    exponent = scale_exponent(form, dtype)
    columns = [rows.scales * 2.0**exponent]
    if rows.minimums is not None:
        columns.append(-rows.minimums)
    elif form.group >= 64:  # A card prefetches no fewer than four bytes of a row at a time.
        columns.append(torch.zeros_like(rows.scales))
    factors = pad(torch.stack(columns, 2), (0, 0, 0, width // form.group - rows.scales.shape[1]))
    scales = fp8_scales(rows.scales, dtype) if (form.kind, form.group) == ("fp8", STEP) else None
    return PackedMatrix(form, inputs, codes, _narrow(factors, dtype), exponent, fp8_scales=scales)


def _pack_codes(codes: Tensor, form: Format) -> Tensor:
    if form.bits == 8:
        return codes.contiguous()
    if form.kind == "fp4":
        signs, magnitudes = zip(*FP4_PLACES, strict=True)
        words = _words(codes >> 3, signs, 16) | _words(codes & 7, magnitudes, 16)
    elif form.kind == "iq4":
        words = _words(codes, (0, 8, 16, 24), 4)
    else:
        words = _words(codes & 15, (0, 4, 8, 12), 16)
    parts = [words, _words(codes >> 4, (0, 2, 4, 6), 8).short()] if form.bits == 6 else [words]
    return torch.cat([part.view(torch.uint8) for part in parts], 1)


def _words(fields: Tensor, places: tuple[int, ...], distance: int) -> Tensor:
    """Packs quantized codes into 32-bit words, in the order in which the tensor cores take weights.

    The first field of each pair goes at its place in a word, and the second `distance` bits higher.
    """
    by_word = fields.unflatten(1, (-1, 4, 2, 4, 2)).permute(2, 5, 0, 1, 4, 3)
    words = fields.new_zeros(by_word.shape[2:], dtype=torch.int32)
    for (first, second), place in zip(by_word, places, strict=True):
        words |= first.int() << place | second.int() << place + distance
    return words.flatten(1)


def _narrow(factors: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts a matrix's scales to the activations' type, unless they lie outside its range.

    Then they stay float32.
    """
    narrow, peaks = factors.to(dtype), factors.abs().amax(1)
    holds = (narrow - factors).abs().amax(1) <= peaks.maximum(peaks[:, :1]) * torch.finfo(dtype).eps
    return narrow if holds.all() else factors
