"""Converts weight rows to the GPU kernels' quantized formats, with a byte for each code before packing."""

import math
from typing import NamedTuple

import torch
from gguf import GGMLQuantizationType
from torch import Tensor
from torch.nn.functional import pad

from formwork.engine.gpu.packed.matrix import STEP, Format
from formwork.engine.weights import ggml
from formwork.engine.weights.codes import Factors
from formwork.engine.weights.quantized import FP4_LEVELS, Float8Matrix, GgmlMatrix, IntegerMatrix, Matrix

_LEAST_GROUP = 16
_ROUNDED_GROUP = 32
_REFITS = 3
_NVFP4_GROUP = 16
_MXFP4_GROUP = 32


class Rows(NamedTuple):
    format: Format
    codes: Tensor
    scales: Tensor
    minimums: Tensor | None = None


def read_exactly(matrix: Matrix, device: torch.device) -> Rows | None:
    """Converts a quantized matrix to a format of the GPU kernels. None if none holds it without loss.

    None if no format holds its values.
    """
    if isinstance(matrix, GgmlMatrix) and matrix.type == GGMLQuantizationType.MXFP4:
        return _read_mxfp4(matrix.blocks.to(device))
    if isinstance(matrix, GgmlMatrix) and matrix.type in ggml.READERS:
        return _read_ggml(matrix, device)
    if not isinstance(matrix, IntegerMatrix | Float8Matrix):
        return None
    inputs = matrix.shape[1]
    group = STEP if matrix.group_size >= inputs else math.gcd(matrix.group_size, STEP)
    if group < _LEAST_GROUP:
        return None
    owners = torch.arange(0, inputs, group, device=device) // matrix.group_size
    values, scales = matrix.values.to(device), matrix.scales.to(device)[:, owners]
    if isinstance(matrix, IntegerMatrix):
        return _integers(values, matrix.bits, group, scales, matrix.zeros.to(device)[:, owners])
    if values.dtype != torch.float8_e4m3fn:
        return None
    codes = values.view(torch.uint8)
    if group == _NVFP4_GROUP and (nibbles := _as_fp4(codes)) is not None:
        return Rows(Format("fp4", 4, group), nibbles, scales)
    return Rows(Format("fp8", 8, group), codes, scales)


def round_rows(weights: Tensor, precision: str) -> Rows:
    """Quantizes rows of fp32 weights to `precision`, a value of `--quantize`."""
    if precision == "fp8":  # One scale for each row, as `torch._scaled_mm` takes on every card with FP8.
        scales = weights.abs().amax(1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
        codes = (weights / scales.clamp(min=1e-30)).to(torch.float8_e4m3fn).view(torch.uint8)
        return Rows(Format("fp8", 8, STEP), codes, scales.expand(-1, -(-weights.shape[1] // STEP)))
    group = _ROUNDED_GROUP
    groups = pad(weights, (0, -weights.shape[1] % group)).unflatten(1, (-1, group))
    if precision == "int4":
        scales, minimums = _fit_four_bits(groups)
        codes = _nearest(groups + minimums, scales).clamp(0, 15).to(torch.uint8)
        return _integers(codes.flatten(1), 4, group, scales[..., 0], 0, minimums[..., 0])
    peaks = groups.abs().amax(-1, keepdim=True)
    codes = (_nearest(groups, peaks / 127) + 128).to(torch.uint8)
    return Rows(Format("integer", 8, group), codes.flatten(1), peaks[..., 0] / 127)


def _nearest(values: Tensor, scales: Tensor) -> Tensor:
    return (values / scales.clamp(min=1e-30)).round()


def _fit_four_bits(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Quantizes groups of weights to 4 bits, fitting each group's scale and minimum by least squares."""
    minimums, mean = -groups.amin(-1, keepdim=True), groups.mean(-1, keepdim=True)
    scales = (groups.amax(-1, keepdim=True) + minimums) / 15
    for _ in range(_REFITS):
        codes = _nearest(groups + minimums, scales).clamp(0, 15)
        middle = codes.mean(-1, keepdim=True)
        spread = (codes - middle).square().sum(-1, keepdim=True)
        scales = ((codes - middle) * groups).sum(-1, keepdim=True) / spread.clamp(min=1e-30)
        minimums = scales * middle - mean
    return scales, minimums


def _integers(
    codes: Tensor, bits: int, group: int, scales: Tensor, zeros: Tensor | int, minimums: Tensor | int = 0
) -> Rows:
    """Converts integer weights to 4, 6 or 8-bit codes centred on zero, with an offset for each group."""
    width, center = max(4, bits + bits % 2), 1 << bits - 1
    offsets = minimums + scales * (zeros - center)
    codes = codes + ((1 << width - 1) - center)
    return Rows(Format("integer", width, group), codes, scales, offsets if offsets.any() else None)


def _read_mxfp4(rows: Tensor) -> Rows:
    """Unpacks rows of MXFP4 blocks into 4-bit codes and scales.

    A block is its scale's exponent, and then bytes that each hold a code from both halves of the block.
    """
    exponents, pairs = rows.unflatten(1, (-1, 1 + _MXFP4_GROUP // 2)).tensor_split([1], 2)
    codes = torch.cat([pairs & 15, pairs >> 4], 2).flatten(1)
    return Rows(Format("fp4", 4, _MXFP4_GROUP), codes, (exponents[..., 0].int() << 23).view(torch.float32))


def _read_ggml(matrix: GgmlMatrix, device: torch.device) -> Rows:
    split = ggml.split_blocks(matrix.blocks.numpy(), matrix.type)
    assert split.scales
    codes, scales = torch.from_numpy(split.values).to(device), _factors(split.scales, device)
    if split.table:
        return Rows(Format("iq4", 4, 32), codes, scales)
    bits, group = int(split.format.removeprefix("UINT")), codes.shape[1] // scales.shape[1]
    minimums = _factors(split.minimums, device) if split.minimums else 0
    return _integers(codes, bits, group, scales, split.zero, minimums)


def _factors(factors: Factors, device: torch.device) -> Tensor:
    coarse = torch.from_numpy(factors.coarse).to(device).float()
    if factors.fine is None:
        return coarse
    fine = torch.from_numpy(factors.fine).to(device)
    return coarse.repeat_interleave(fine.shape[1] // coarse.shape[1], 1) * fine


def _as_fp4(codes: Tensor) -> Tensor | None:
    """Recovers the 4-bit codes of NVFP4 weights that were read as FP8. None if a value has none."""
    levels = torch.tensor(FP4_LEVELS)
    table = torch.full((256,), len(levels), dtype=torch.uint8)
    table[levels.to(torch.float8_e4m3fn).view(torch.uint8).int()] = torch.arange(len(levels)).byte()
    nibbles = table.to(codes.device)[codes.int()]
    return nibbles if nibbles.max() < len(levels) else None
