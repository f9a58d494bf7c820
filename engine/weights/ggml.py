"""Unpacks ggml's quantized blocks, such as Q4_K, into codes and scales, without loss."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

from formwork.engine.weights.codes import Codes, Factors

Bytes = np.ndarray
"""The raw bytes of ggml's blocks, as uint8 of shape [blocks, bytes]."""


def split_blocks(rows: np.ndarray, kind: GGMLQuantizationType) -> Codes:
    """Splits rows of ggml's blocks, of shape [outputs, bytes of a row], into codes and scales."""

    def by_row(array: np.ndarray) -> np.ndarray:
        return array.reshape(len(rows), -1)

    def factors_by_row(factors: Factors | None) -> Factors | None:
        if factors is None:
            return None
        fine = factors.fine
        return Factors(by_row(factors.coarse), None if fine is None else by_row(fine).view(np.int8))

    codes = READERS[kind](rows.reshape(-1, GGML_QUANT_SIZES[kind][1]))
    return replace(
        codes,
        values=by_row(codes.values),
        scales=factors_by_row(codes.scales),
        minimums=factors_by_row(codes.minimums),
    )


def _cut(blocks: Bytes, *sizes: int) -> list[Bytes]:
    """Cuts ggml's blocks into their fields of the given sizes, in order."""
    return [np.ascontiguousarray(field) for field in np.split(blocks, np.cumsum(sizes[:-1]), axis=1)]


def _unpack(field: Bytes, bits: int, run: int) -> Bytes:
    """Unpacks ggml's bit fields. Each run of bytes gives all its lowest `bits`, then the next ones."""
    runs = field.reshape(-1, run)
    parts = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.concatenate(parts, axis=1).reshape(len(field), -1)


def _half(field: Bytes, fine: Bytes | None = None) -> Factors:
    return Factors(field.view(np.float16), fine)


def _q4_0(blocks: Bytes) -> Codes:
    scale, low = _cut(blocks, 2, 16)
    return Codes("UINT4", _unpack(low, 4, 16), _half(scale), zero=8)


def _q4_1(blocks: Bytes) -> Codes:
    scale, offset, low = _cut(blocks, 2, 2, 16)
    return Codes("UINT4", _unpack(low, 4, 16), _half(scale), Factors(-offset.view(np.float16)))


def _five_bits(low: Bytes, high: Bytes) -> Bytes:
    return _unpack(low, 4, 16) | np.unpackbits(high, axis=1, bitorder="little") * np.uint8(16)


def _q5_0(blocks: Bytes) -> Codes:
    scale, high, low = _cut(blocks, 2, 4, 16)
    return Codes("UINT5", _five_bits(low, high), _half(scale), zero=16)


def _q5_1(blocks: Bytes) -> Codes:
    scale, offset, high, low = _cut(blocks, 2, 2, 4, 16)
    return Codes("UINT5", _five_bits(low, high), _half(scale), Factors(-offset.view(np.float16)))


def _q8_0(blocks: Bytes) -> Codes:
    scale, signed = _cut(blocks, 2, 32)
    return Codes("UINT8", signed ^ 128, _half(scale), zero=128)


def _q2_k(blocks: Bytes) -> Codes:
    fine, low, scale, minimum = _cut(blocks, 16, 64, 2, 2)
    return Codes("UINT2", _unpack(low, 2, 32), _half(scale, fine & 15), _half(minimum, fine >> 4))


def _q3_k(blocks: Bytes) -> Codes:
    high, low, fine_low, fine_high, scale = _cut(blocks, 32, 64, 8, 4, 2)
    fine = (_unpack(fine_low, 4, 8) | _unpack(fine_high, 2, 4) << 4) - 32
    return Codes("UINT3", _unpack(low, 2, 32) | _unpack(high, 1, 32) << 2, _half(scale, fine), zero=4)


def _six_bit_factors(field: Bytes) -> tuple[Factors, Factors]:
    """Unpacks Q4_K's and Q5_K's 6-bit scales and minimums. The first four hold the others' top bits."""
    scale, minimum, scales, minimums, rest = _cut(field, 2, 2, 4, 4, 4)
    return (
        _half(scale, np.hstack([scales & 63, rest & 15 | scales >> 6 << 4])),
        _half(minimum, np.hstack([minimums & 63, rest >> 4 | minimums >> 6 << 4])),
    )


def _q4_k(blocks: Bytes) -> Codes:
    factors, low = _cut(blocks, 16, 128)
    return Codes("UINT4", _unpack(low, 4, 32), *_six_bit_factors(factors))


def _q5_k(blocks: Bytes) -> Codes:
    factors, high, low = _cut(blocks, 16, 32, 128)
    return Codes("UINT5", _unpack(low, 4, 32) | _unpack(high, 1, 32) << 4, *_six_bit_factors(factors))


def _q6_k(blocks: Bytes) -> Codes:
    low, high, fine, scale = _cut(blocks, 128, 64, 16, 2)
    return Codes("UINT6", _unpack(low, 4, 64) | _unpack(high, 2, 32) << 4, _half(scale, fine), zero=32)


def _iq4_nl(blocks: Bytes) -> Codes:
    scale, low = _cut(blocks, 2, 16)
    return Codes("WIDE_TABLE", _unpack(low, 4, 16), _half(scale), table=quants.IQ4_NL.kvalues)


def _iq4_xs(blocks: Bytes) -> Codes:
    scale, fine_high, fine_low, low = _cut(blocks, 2, 2, 4, 128)
    fine = (_unpack(fine_low, 4, 1) | _unpack(fine_high, 2, 1) << 4) - 32
    return Codes("WIDE_TABLE", _unpack(low, 4, 16), _half(scale, fine), table=quants.IQ4_NL.kvalues)


def _mxfp4(blocks: Bytes) -> Codes:
    exponent, low = _cut(blocks, 1, 16)
    # The table holds twice the values, so that they are whole numbers.
    halved = Factors(np.maximum(exponent, 1) - 1)
    return Codes("SMALL_TABLE", _unpack(low, 4, 16), halved, table=quants.MXFP4.kvalues)


READERS: dict[GGMLQuantizationType, Callable[[Bytes], Codes]] = {
    GGMLQuantizationType.Q4_0: _q4_0,
    GGMLQuantizationType.Q4_1: _q4_1,
    GGMLQuantizationType.Q5_0: _q5_0,
    GGMLQuantizationType.Q5_1: _q5_1,
    GGMLQuantizationType.Q8_0: _q8_0,
    GGMLQuantizationType.Q2_K: _q2_k,
    GGMLQuantizationType.Q3_K: _q3_k,
    GGMLQuantizationType.Q4_K: _q4_k,
    GGMLQuantizationType.Q5_K: _q5_k,
    GGMLQuantizationType.Q6_K: _q6_k,
    GGMLQuantizationType.IQ4_NL: _iq4_nl,
    GGMLQuantizationType.IQ4_XS: _iq4_xs,
    GGMLQuantizationType.MXFP4: _mxfp4,
}
