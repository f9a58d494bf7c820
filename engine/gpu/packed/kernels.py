"""The Triton kernels that dequantize quantized weight matrices, and multiply by them.

Weights are dequantized in registers, a *piece* of 64 inputs at a time. They are the left operand of each
product, since that is the one which the tensor cores take from registers, and the right one may then be 16
tokens. A *step* of a loop is two pieces, each with its own loads and product. Given one product, Triton
shares out the tokens among the warps, and each dequantizes the same weights. Given one load for both,
Triton 3.8 sends the weights through shared memory.

With `PTX`, a program of `pairs.py` dequantizes them in 16 bits, too small by the factor `GAIN`. Without, it
is done in float32, and a stored scale times `UNIT` is the true one.
"""

# Triton takes a parameter's annotation as an order to the compiler, so only constants have one.
# mypy: allow-untyped-defs, allow-incomplete-defs

import numpy as np
import triton
import triton.language as tl
from gguf.quants import IQ4_NL

from formwork.engine.gpu.packed.matrix import FP4_PLACES

_IQ4_0, _IQ4_1, _IQ4_2, _IQ4_3 = map(
    tl.constexpr, (np.array(IQ4_NL.kvalues) + 128).astype(np.uint8).view(np.int32).tolist()
)
"""The 16 values of ggml's IQ4_NL lookup table, plus 128, packed four to a 32-bit word."""
_FP4_SIGNS, _FP4_MAGNITUDES = (
    tl.constexpr(sum(place << 4 * pair for pair, place in enumerate(places)))
    for places in zip(*FP4_PLACES, strict=True)
)
"""The bit positions of the FP4 codes' signs and magnitudes in a word, packed as four bits each."""


@triton.jit
def _words(row, piece):
    """Loads the packed words of 64 quantized weights from each row, as (rows, 8). See `packing.py`."""
    loaded = tl.load(row + (piece * 8 + tl.arange(0, 8)[None, :])).to(tl.uint32)
    return loaded.reshape(row.shape[0], 4, 2).permute(0, 2, 1).reshape(row.shape[0], 8)


@triton.jit
def _low_and_high(row, piece, steps, BITS: tl.constexpr):
    """Loads the low four bits of 64 quantized weights a row and, for 6-bit weights, the top two."""
    low = _words(row.to(tl.pointer_type(tl.uint32)), piece)
    high = low
    if BITS == 6:
        high = _words((row + steps * 64).to(tl.pointer_type(tl.uint16)), piece)
    return low, high


@triton.jit
def _codes(row, piece, steps, KIND: tl.constexpr, BITS: tl.constexpr):
    """Loads and unpacks 64 quantized weights from each row of a matrix, as (rows, 64)."""
    if BITS == 8:
        result = tl.load(row + (piece * 64 + tl.arange(0, 64)[None, :]))
    else:
        low, high = _low_and_high(row, piece, steps, BITS)
        low = low[:, None, :, None]
        pairs = tl.arange(0, 4)[:, None, None].to(tl.uint32)
        sides = tl.arange(0, 2)[None, None, :].to(tl.uint32)
        if KIND == "fp4":
            signs = low >> (16 * sides + (_FP4_SIGNS >> 4 * pairs & 15)) & 1
            result = low >> (16 * sides + (_FP4_MAGNITUDES >> 4 * pairs & 15)) & 7 | signs << 3
        else:
            result = low >> (8 * pairs + 4 * sides if KIND == "iq4" else 4 * pairs + 16 * sides) & 15
        if BITS == 6:
            result |= (high[:, None, :, None] >> (2 * pairs + 8 * sides) & 3) << 4
        result = result.reshape(row.shape[0], 64)
    return result.to(tl.int32)


@triton.jit
def _half(bits):
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _levels(codes, KIND: tl.constexpr, BITS: tl.constexpr):
    """Converts codes to their levels.

    FP8 and FP4 go through a float16's fields, so any card can read them.
    """
    if KIND == "fp8":
        levels = _half((codes & 127) << 7 | (codes & 128) << 8) * 256.0
    elif KIND == "fp4":
        levels = _half((codes & 7) << 9 | (codes & 8) << 12) * 16384.0
    elif KIND == "iq4":
        words = tl.where(codes < 8, tl.where(codes < 4, _IQ4_0, _IQ4_1), tl.where(codes < 12, _IQ4_2, _IQ4_3))
        levels = (((words >> (codes & 3) * 8) & 255) - 128).to(tl.float32)
    else:
        levels = (codes - (1 << (BITS - 1))).to(tl.float32)
    return levels


@triton.jit
def _spread(values, COUNT: tl.constexpr):
    """Repeats each column of a 2-D Triton tensor, to `COUNT` columns in all."""
    rows: tl.constexpr = values.shape[0]
    columns: tl.constexpr = values.shape[1]
    return values[:, :, None].broadcast_to(rows, columns, COUNT // columns).reshape(rows, COUNT)


@triton.constexpr_function
def _repeated(dtype, count):
    return (dtype,) * count


@triton.jit
def _in_pairs(
    row, factors, groups, piece, steps, BITS: tl.constexpr, OFFSETS: tl.constexpr, PTX: tl.constexpr
):
    """Dequantizes 64 weights of each row with PTX, two at a time, as (rows, 64)."""
    ROWS: tl.constexpr = row.shape[0]
    dtype: tl.constexpr = factors.dtype.scalar.element_ty
    both = tl.load(factors.to(tl.pointer_type(tl.uint32 if OFFSETS else tl.uint16)) + groups)
    FACTORS: tl.constexpr = "r,r,r,r" if OFFSETS else "h,h,h,h"
    if BITS == 8:
        pairs = row.to(tl.pointer_type(tl.uint16)) + (piece * 32 + tl.arange(0, 32)[None, :])
        words, both = tl.load(pairs).to(tl.uint32), _spread(both, 32)
        a, b = tl.inline_asm_elementwise(
            PTX,
            "=h,=h,r,r," + FACTORS,
            [words, words, both, both, both, both],
            _repeated(dtype, 2),
            is_pure=True,
            pack=1,
        )
        weights = tl.join(a, b)
    else:
        low, high = _low_and_high(row, piece, steps, BITS)
        # A word's four pairs lie 16 inputs apart, so each may be in another group.
        even, odd = _spread(both, 4).reshape(ROWS, 1, 2, 2).split()
        first, third = even.split()
        second, fourth = odd.split()
        a, b, c, d, e, f, g, h = tl.inline_asm_elementwise(
            PTX,
            "=h,=h,=h,=h,=h,=h,=h,=h,r,r," + FACTORS,
            [low, high, first, second, third, fourth],
            _repeated(dtype, 8),
            is_pure=True,
            pack=1,
        )
        weights = tl.join(tl.join(tl.join(a, e), tl.join(c, g)), tl.join(tl.join(b, f), tl.join(d, h)))
        weights = weights.permute(0, 2, 3, 1, 4)
    return weights.reshape(ROWS, 64)


@triton.jit
def _weights(
    codes,
    factors,
    rows,
    piece,
    steps,
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    OFFSETS: tl.constexpr,
    PTX: tl.constexpr,
    UNIT: tl.constexpr,
):
    """Loads and dequantizes 64 weights of each row, as (rows, 64). A row has `steps` times 128."""
    earlier_steps = rows.to(tl.int64)[:, None] * steps
    if KIND == "plain":
        weights = tl.load(codes + earlier_steps * 128 + (piece * 64 + tl.arange(0, 64)[None, :]))
    else:
        row = codes + earlier_steps * (16 * BITS)
        factors += earlier_steps * (128 // GROUP * (1 + OFFSETS))
        groups = (piece >> 1 if GROUP == 128 else piece * (64 // GROUP)) + tl.arange(0, (63 + GROUP) // GROUP)
        if PTX is not None:
            weights = _in_pairs(row, factors, groups[None, :], piece, steps, BITS, OFFSETS, PTX)
        else:
            scales = factors + groups[None, :] * (1 + OFFSETS)
            weights = _levels(_codes(row, piece, steps, KIND, BITS), KIND, BITS)
            weights *= _spread(tl.load(scales).to(tl.float32) * UNIT, 64)
            if OFFSETS:
                weights += _spread(tl.load(scales + 1).to(tl.float32), 64)
    return weights


@triton.jit(do_not_specialize=["count"])
def dequantize_rows(
    codes,
    factors,
    steps,
    inputs,
    chosen,
    count,
    output,
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    OFFSETS: tl.constexpr,
    PTX: tl.constexpr,
    GAIN: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
):
    """A kernel that dequantizes a matrix's rows: those that `chosen` lists, or else the first `count`."""
    places, piece = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    rows = tl.minimum(places, count - 1)
    if chosen is not None:
        rows = tl.load(chosen + rows)
    weights = _weights(codes, factors, rows, piece, steps, KIND, BITS, GROUP, OFFSETS, PTX, UNIT)
    columns = piece * 64 + tl.arange(0, 64)[None, :]
    real = (places[:, None] < count) & (columns < inputs)
    tl.store(
        output + places[:, None].to(tl.int64) * inputs + columns, weights.to(tl.float32) * GAIN, mask=real
    )


@triton.jit(do_not_specialize=["count"])
def multiply(
    codes,
    factors,
    steps,
    inputs,
    outputs,
    bias,
    states,
    state_stride,
    count,
    output,
    output_stride,
    partial,
    arrivals,
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    OFFSETS: tl.constexpr,
    PTX: tl.constexpr,
    GAIN: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
    PADDED: tl.constexpr,
):
    """A kernel that multiplies a tile of a quantized matrix's rows by a tile of `count` tokens.

    Several programs may share the inputs, so that a small product fills the card. The last of
    them to arrive adds their results in a fixed order, and sets their counter in `arrivals` back to zero.
    """
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    places = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    split, splits = tl.program_id(2), tl.num_programs(2)
    rows = tl.minimum(places, outputs - 1)
    sources = states + tl.minimum(tokens, count - 1) * state_stride
    result = tl.zeros((ROWS, TOKENS), tl.float32)
    for step in range(split * steps // splits, (split + 1) * steps // splits):
        for half in tl.static_range(2):
            piece = 2 * step + half
            weights = _weights(codes, factors, rows, piece, steps, KIND, BITS, GROUP, OFFSETS, PTX, UNIT)
            result = _accumulate(result, weights, sources, piece * 64, inputs, DEPTH, PADDED)
    result *= GAIN

    real = (places[:, None] < outputs) & (tokens[None, :] < count)
    if splits == 1:
        _store(output + tokens * output_stride, places, result, bias, rows, real)
    else:
        entries = partial + tokens[None, :] * outputs + places[:, None]
        tl.store(entries + split * count * outputs, result, mask=real)
        tl.debug_barrier()  # One thread counts the arrival, for all.
        counter = arrivals + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        if tl.atomic_add(counter, 1, sem="acq_rel") == splits - 1:
            total = tl.zeros((ROWS, TOKENS), tl.float32)
            for other in range(splits):
                total += tl.load(entries + other * count * outputs, real, 0.0, cache_modifier=".cg")
            _store(output + tokens * output_stride, places, total, bias, rows, real)
            tl.store(counter, 0)


@triton.jit
def multiply_experts(
    codes,
    factors,
    steps,
    inputs,
    outputs,
    bias,
    states,
    state_stride,
    tiles,
    order,
    shares,
    output,
    FAN_OUT: tl.constexpr,
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    OFFSETS: tl.constexpr,
    PTX: tl.constexpr,
    GAIN: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
    PADDED: tl.constexpr,
):
    """A kernel that multiplies one MoE expert's rows by a tile of the tokens that chose it. See `Grouping`.

    `FAN_OUT` consecutive choices read the same row of `states`.
    """
    tile = tiles + tl.program_id(0) * 3
    expert, start, end = tl.load(tile), tl.load(tile + 1) + tl.program_id(2) * TOKENS, tl.load(tile + 2)
    if start < end:
        in_tile = start + tl.arange(0, TOKENS) < end
        choices = tl.load(order + start + tl.arange(0, TOKENS), mask=in_tile, other=0)
        places = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
        rows = expert * outputs + tl.minimum(places, outputs - 1)
        sources = states + choices // FAN_OUT * state_stride
        result = tl.zeros((ROWS, TOKENS), tl.float32)
        for step in range(steps):
            for half in tl.static_range(2):
                piece = 2 * step + half
                weights = _weights(codes, factors, rows, piece, steps, KIND, BITS, GROUP, OFFSETS, PTX, UNIT)
                result = _accumulate(result, weights, sources, piece * 64, inputs, DEPTH, PADDED)
        result *= GAIN
        if bias is not None:
            result += tl.load(bias + rows).to(tl.float32)[:, None]
        if shares is not None:
            result *= tl.load(shares + choices).to(tl.float32)[None, :]
        real = (places[:, None] < outputs) & in_tile[None, :]
        tl.store(output + choices[None, :] * outputs + places[:, None], result, mask=real)


@triton.jit
def _accumulate(result, weights, sources, start, inputs, DEPTH: tl.constexpr, PADDED: tl.constexpr):
    """Adds the product of weights and inputs to a running sum, `DEPTH` inputs at a time."""
    COUNT: tl.constexpr = weights.shape[1]
    if COUNT > DEPTH:
        first, second = weights.reshape(weights.shape[0], 2, COUNT // 2).permute(0, 2, 1).split()
        result = _accumulate(result, first, sources, start, inputs, DEPTH, PADDED)
        result = _accumulate(result, second, sources, start + COUNT // 2, inputs, DEPTH, PADDED)
    else:
        columns = start + tl.arange(0, COUNT)[:, None]
        if PADDED:
            values = tl.load(sources[None, :] + columns, mask=columns < inputs, other=0.0)
        else:
            values = tl.load(sources[None, :] + columns)
        result = tl.dot(weights.to(values.dtype), values, result, input_precision="ieee")
    return result


@triton.jit
def _store(targets, places, result, bias, rows, real):
    if bias is not None:
        result += tl.load(bias + rows).to(tl.float32)[:, None]
    tl.store(targets[None, :] + places[:, None], result, mask=real)
