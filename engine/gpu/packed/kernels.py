"""The Triton kernels that read a `PackedMatrix`.

Weights are widened in registers, a step of inputs at a time. They are the left operand of each product,
since that is the one which the matrix units take from registers, and the right one may then be 16 tokens.
"""

# Triton takes a parameter's annotation as an order to the compiler, so only constants have one.
# mypy: allow-untyped-defs, allow-incomplete-defs

import numpy as np
import triton
import triton.language as tl
from gguf.quants import IQ4_NL

_IQ4_0, _IQ4_1, _IQ4_2, _IQ4_3 = map(
    tl.constexpr, (np.array(IQ4_NL.kvalues) + 128).astype(np.uint8).view(np.int32).tolist()
)
"""The table's levels plus 128, four to a word."""


@triton.jit
def _codes(codes, rows, step, steps, BITS: tl.constexpr, STEP: tl.constexpr):
    row = codes + rows * steps * (STEP * BITS // 8)
    if BITS == 8:
        result = tl.load(row + step * STEP + tl.arange(0, STEP)[None, :])
    else:
        low = tl.load(row + step * (STEP // 2) + tl.arange(0, STEP // 2)[None, :])
        result = tl.interleave(low & 15, low >> 4)
        if BITS == 6:
            high = tl.load(row + steps * (STEP // 2) + step * (STEP // 4) + tl.arange(0, STEP // 4)[None, :])
            even, odd = tl.interleave(high << 4, high), tl.interleave(high << 2, high >> 2)
            result |= tl.interleave(even, odd) & 48
    return result.to(tl.int32)


@triton.jit
def _centered(codes, CENTER: tl.constexpr):
    """A code is put in the mantissa of 2**23, which is several times quicker than converting it."""
    return (codes | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + CENTER)


@triton.jit
def _half(bits):
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _levels(codes, KIND: tl.constexpr, BITS: tl.constexpr):
    """Small floats are moved into the fields of a float16, so that cards without FP8 can read them."""
    if KIND == "fp8":
        levels = _half((codes & 127) << 7 | (codes & 128) << 8) * 256.0
    elif KIND == "fp4":
        levels = _half((codes & 7) << 9 | (codes & 8) << 12) * 16384.0
    elif KIND == "iq4":
        words = tl.where(codes < 8, tl.where(codes < 4, _IQ4_0, _IQ4_1), tl.where(codes < 12, _IQ4_2, _IQ4_3))
        levels = _centered((words >> (codes & 3) * 8) & 255, 128)
    else:
        levels = _centered(codes, 1 << (BITS - 1))
    return levels


@triton.jit
def _weights(
    codes,
    scales,
    minimums,
    rows,
    step,
    steps,
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
):
    """Shape (rows, STEP). Each row has `steps` such steps."""
    rows = rows.to(tl.int64)[:, None]
    if KIND == "plain":
        weights = tl.load(codes + (rows * steps + step) * STEP + tl.arange(0, STEP)[None, :])
    else:
        groups = (rows * steps + step) * (STEP // GROUP) + tl.arange(0, STEP // GROUP)[None, :]
        levels = _levels(_codes(codes, rows, step, steps, BITS, STEP), KIND, BITS)
        grouped = tl.reshape(levels, (rows.shape[0], STEP // GROUP, GROUP))
        grouped *= tl.load(scales + groups).to(tl.float32)[:, :, None]
        if minimums is not None:
            grouped -= tl.load(minimums + groups).to(tl.float32)[:, :, None]
        weights = tl.reshape(grouped, (rows.shape[0], STEP))
    return weights


@triton.jit(do_not_specialize=["count"])
def widen_rows(
    codes,
    scales,
    minimums,
    steps,
    inputs,
    chosen,
    count,
    output,
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Write out the rows that `chosen` lists, or without it the first `count`."""
    places, step = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    rows = tl.minimum(places, count - 1)
    if chosen is not None:
        rows = tl.load(chosen + rows)
    weights = _weights(codes, scales, minimums, rows, step, steps, KIND, BITS, GROUP, STEP)
    columns = step * STEP + tl.arange(0, STEP)[None, :]
    real = (places[:, None] < count) & (columns < inputs)
    tl.store(output + places[:, None].to(tl.int64) * inputs + columns, weights, mask=real)


@triton.jit(do_not_specialize=["count"])
def multiply(
    codes,
    scales,
    minimums,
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
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
):
    """The product of some rows of the matrix and some of `count` tokens.

    With `partial`, several programs share the inputs, so that a small product fills the card. The last of
    them to arrive adds their results in a fixed order, and sets their counter in `arrivals` back to zero.
    """
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    places = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    split, splits = tl.program_id(2), tl.num_programs(2)
    rows = tl.minimum(places, outputs - 1)
    result = tl.zeros((ROWS, TOKENS), tl.float32)
    for step in range(split * steps // splits, (split + 1) * steps // splits):
        weights = _weights(codes, scales, minimums, rows, step, steps, KIND, BITS, GROUP, STEP)
        result = _accumulate(result, weights, states + tokens * state_stride, tokens < count, step, inputs)

    real = (places[:, None] < outputs) & (tokens[None, :] < count)
    if partial is None:
        _store(output + tokens * output_stride, places, result, bias, rows, real)
    else:
        entries = partial + tokens[None, :] * outputs + places[:, None]
        tl.store(entries + split * count * outputs, result, mask=real)
        tl.debug_barrier()  # One thread counts the arrival, for all.
        if tl.atomic_add(arrivals + tl.program_id(1), 1, sem="acq_rel") == splits - 1:
            total = tl.zeros((ROWS, TOKENS), tl.float32)
            for other in range(splits):
                total += tl.load(entries + other * count * outputs, real, 0.0, cache_modifier=".cg")
            _store(output + tokens * output_stride, places, total, bias, rows, real)
            tl.store(arrivals + tl.program_id(1), 0)


@triton.jit
def multiply_experts(
    codes,
    scales,
    minimums,
    steps,
    inputs,
    outputs,
    bias,
    states,
    state_stride,
    tiles,
    order,
    factors,
    output,
    FAN_OUT: tl.constexpr,
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
):
    """Some rows of one expert, for a tile of the choices that name it. See `Grouping`.

    `FAN_OUT` consecutive choices read the same row of `states`.
    """
    tile = tiles + tl.program_id(0) * 3
    expert, start, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    if start < end:
        in_tile = start + tl.arange(0, TOKENS) < end
        choices = tl.load(order + start + tl.arange(0, TOKENS), mask=in_tile, other=0)
        places = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
        rows = expert * outputs + tl.minimum(places, outputs - 1)
        sources = states + choices // FAN_OUT * state_stride
        result = tl.zeros((ROWS, TOKENS), tl.float32)
        for step in range(steps):
            weights = _weights(codes, scales, minimums, rows, step, steps, KIND, BITS, GROUP, STEP)
            result = _accumulate(result, weights, sources, in_tile, step, inputs)
        if bias is not None:
            result += tl.load(bias + rows).to(tl.float32)[:, None]
        if factors is not None:
            result *= tl.load(factors + choices).to(tl.float32)[None, :]
        real = (places[:, None] < outputs) & in_tile[None, :]
        tl.store(output + choices[None, :] * outputs + places[:, None], result, mask=real)


@triton.jit
def _accumulate(result, weights, sources, real, step, inputs):
    columns = step * weights.shape[1] + tl.arange(0, weights.shape[1])[:, None]
    values = tl.load(sources[None, :] + columns, mask=real[None, :] & (columns < inputs), other=0.0)
    return tl.dot(weights.to(values.dtype), values, result, input_precision="ieee")


@triton.jit
def _store(targets, places, result, bias, rows, real):
    if bias is not None:
        result += tl.load(bias + rows).to(tl.float32)[:, None]
    tl.store(targets[None, :] + places[:, None], result, mask=real)
