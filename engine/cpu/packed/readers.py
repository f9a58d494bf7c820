"""Chooses the CPU kernels' format for each weight matrix, and reads its rows as quantized codes."""

import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from formwork.engine.weights import ggml
from formwork.engine.weights.codes import Codes, Factors
from formwork.engine.weights.quantized import (
    FP4_LEVELS,
    Float8Matrix,
    GgmlMatrix,
    IntegerMatrix,
    Matrix,
    dequantize,
)

Precision: TypeAlias = Literal["float32", "16-bit", "int8", "int4"]
Reader: TypeAlias = Callable[[slice], Codes]

GRAIN = 32
"""The multiple to which the input width of every packed weight matrix is padded."""
NVFP4_GROUP = 16
INTEGER_FORMATS = ("UINT2", "UINT3", "UINT4", "UINT5", "UINT8", "UINT8_ASYMMETRIC")


class Readers:
    """Chooses how each weight matrix's rows are read and quantized for the CPU kernels.

    A quantized matrix keeps its values if a format holds them. Others are rounded to a precision.
    """

    def __init__(self, ffi: Any, kernels: Any) -> None:
        self._ffi, self._kernels = ffi, kernels

    def choose(self, weight: Matrix, precision: Precision) -> Reader:
        exact = None if precision == "float32" else self._exact(weight)
        return exact or (lambda rows: self._rounded(dequantize(weight, rows), precision))

    def _exact(self, weight: Matrix) -> Reader | None:
        if isinstance(weight, GgmlMatrix) and weight.type in ggml.READERS:
            return lambda rows: ggml.split_blocks(weight.blocks[rows].numpy(), weight.type)
        if isinstance(weight, IntegerMatrix):
            return self._integers(weight)
        if isinstance(weight, Float8Matrix) and weight.values.dtype == torch.float8_e4m3fn:
            return _float8(weight) or _nvfp4(weight)
        return None

    def _integers(self, weight: IntegerMatrix) -> Reader | None:
        scales = _evenly(weight.scales, weight.group_size, weight.shape[1])
        zeros = _evenly(weight.zeros, weight.group_size, weight.shape[1])
        span, least, most = weight.shape[1] // scales.shape[1], int(zeros.min()), int(zeros.max())
        if np.array_equal(halves := torch.from_numpy(scales).half().numpy(), scales):
            scales = halves
        for name in INTEGER_FORMATS:
            info = self._kernels.format_info(getattr(self._kernels, name))
            takes_zeros = most - info.center < 128 if info.has_minimums else least == most == info.center
            if info.bits >= weight.bits and span % info.group == 0 and takes_zeros:
                break
        else:
            return None

        def read(rows: slice) -> Codes:
            values = weight.values[rows].numpy()
            if least == most:
                return Codes(name, values, Factors(scales[rows]), zero=least)
            shifts = (zeros[rows] - info.center).astype(np.int8).repeat(span // info.group, axis=1)
            return Codes(name, values, Factors(scales[rows]), Factors(scales[rows], shifts), info.center)

        return read

    def _rounded(self, rows: Tensor, precision: Precision) -> Codes:
        weights = rows.detach().contiguous().numpy()
        if precision == "float32":
            return Codes("FLOAT32", weights)
        kernels, (count, inputs) = self._kernels, weights.shape

        def call(function: Any, *arguments: np.ndarray | int) -> None:
            function(
                *(
                    each if isinstance(each, int) else self._ffi.cast("void *", each.ctypes.data)
                    for each in arguments
                )
            )

        if precision == "16-bit":
            span = kernels.int16_span()
            shorts, exponents = (
                np.empty(weights.shape, np.int16),
                np.empty((count, -(-inputs // span)), np.uint8),
            )
            call(kernels.quantize_to_int16, weights, count, inputs, shorts, exponents)
            return Codes("INT16", shorts, Factors(exponents, span=span))
        values, scales = np.empty(weights.shape, np.uint8), np.empty((count, inputs // GRAIN), np.float16)
        if precision == "int8":
            call(kernels.quantize_to_uint8, weights, scales.size, values, scales)
            return Codes("UINT8", values, Factors(scales), zero=128)
        minimums = np.empty_like(scales)
        call(kernels.quantize_to_uint4, weights, scales.size, values, scales, minimums)
        return Codes("UINT4", values, Factors(scales), Factors(minimums))


def _float8(weight: Float8Matrix) -> Reader | None:
    scales = _evenly(weight.scales, weight.group_size, weight.shape[1])
    if weight.shape[1] // scales.shape[1] % GRAIN:
        return None
    return lambda rows: Codes("FLOAT8", weight.values[rows].view(torch.uint8).numpy(), Factors(scales[rows]))


def _nvfp4(weight: Float8Matrix) -> Reader | None:
    """Returns a reader of NVFP4 weights that are held as FP8, or None if some value is not FP4's.

    The table has the values' doubles, which are whole numbers.
    """
    code_of = np.full(256, len(FP4_LEVELS), np.uint8)
    code_of[torch.tensor(FP4_LEVELS).to(weight.values.dtype).view(torch.uint8).numpy()] = range(
        len(FP4_LEVELS)
    )
    codes = code_of[weight.values.view(torch.uint8).numpy()]
    if weight.group_size != NVFP4_GROUP or codes.max() == len(FP4_LEVELS):
        return None
    halved, table = (weight.scales / 2).numpy(), tuple(int(2 * level) for level in FP4_LEVELS)
    return lambda rows: Codes("SHORT_TABLE", codes[rows], Factors(halved[rows]), table=table)


def _evenly(by_group: Tensor, group_size: int, inputs: int) -> np.ndarray:
    """Expands a quantized matrix's scales to equal spans of inputs, as its last group may be short."""
    span = inputs if group_size >= inputs else math.gcd(group_size, inputs)
    return by_group.numpy()[:, np.arange(0, inputs, span) // group_size]
