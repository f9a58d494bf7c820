"""Products on the card's FP8 tensor cores, through `torch._scaled_mm`. They round the activations to FP8.

| The weights' scales | Cards | Activations have a scale for |
|---|---|---|
| One for each row, or for the matrix | 8.9 and later | Each token |
| One for each block of 128 by 128 | 9.0, with CUDA 12.9 or later | Each 128 inputs of a token |
"""

# Triton takes a parameter's annotation as an order to the compiler, so only constants have one.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from formwork.engine.gpu import support
from formwork.engine.gpu.packed.matrix import STEP, Fp8Scales, PackedMatrix

FP8_TOKENS = 64
"""The most tokens of a matrix product that skips the FP8 tensor cores, as it is bound by memory."""
_FP8 = torch.float8_e4m3fn
_LARGEST = tl.constexpr(torch.finfo(_FP8).max)


def fp8_scales(scales: Tensor, dtype: torch.dtype) -> Fp8Scales | None:
    """Converts a matrix's scales to a form that `torch._scaled_mm` takes. None if the card can't use them."""
    (rows, steps), device = scales.shape, scales.device
    # Not every supported torch writes float16 with scales by row.
    if dtype != torch.bfloat16 or not support.has_fp8(device):
        return None
    if (scales == scales[:, :1]).all():
        return Fp8Scales(scales[:, 0].contiguous()[:, None], 1).of_rows(0, rows)
    # cuBLAS reads a row of block scales in fours. Torch does not check that, and the product would be wrong.
    if _has_block_scales(device) and rows % STEP == 0 and steps % 4 == 0:
        blocks = scales.unflatten(0, (-1, STEP))
        if (blocks == blocks[:, :1]).all():
            return Fp8Scales(blocks[:, 0].contiguous(), STEP)
    return None


def multiply_fp8(states: Tensor, matrix: PackedMatrix) -> Tensor:
    """Computes `states @ matrix.T` on the FP8 tensor cores, for a matrix with `fp8_scales`."""
    assert matrix.fp8_scales
    scales, height = matrix.fp8_scales
    count, steps = len(states), matrix.codes.shape[1] // STEP
    padded = count if height == 1 else count + -count % 4  # cuBLAS requires it with block scales.
    codes = states.new_empty((padded, steps * STEP), dtype=_FP8)
    state_scales = states.new_empty((padded, 1) if height == 1 else (steps, padded), dtype=torch.float32)
    _round_states[padded,](
        states,
        states.stride(0),
        count,
        codes,
        state_scales,
        INPUTS=matrix.inputs,
        BY_STEP=height > 1,
        STEP=STEP,
        STEPS=triton.next_power_of_2(steps),
        num_warps=4 if steps <= 32 else 8 if steps <= 128 else 16,
    )
    product = torch._scaled_mm(
        codes,
        matrix.codes.view(_FP8).T,
        state_scales if height == 1 else state_scales.T,
        scales.view(1, -1) if height == 1 else scales.T,
        out_dtype=states.dtype,
    )
    return product[:count]


def _has_block_scales(device: torch.device) -> bool:
    version = tuple(map(int, (torch.version.cuda or "0").split(".")))
    return support.capability(device)[0] == 9 and version >= (12, 9)


@triton.jit(do_not_specialize=["count"])
def _round_states(
    states,
    stride,
    count,
    codes,
    scales,
    INPUTS: tl.constexpr,
    BY_STEP: tl.constexpr,
    STEP: tl.constexpr,
    STEPS: tl.constexpr,
):
    """Round one token's activations to FP8, scaled so that the largest fits. Padding gets zeros."""
    WIDTH: tl.constexpr = (INPUTS + STEP - 1) // STEP * STEP
    token, steps = tl.program_id(0), tl.arange(0, STEPS)[:, None]
    columns = steps * STEP + tl.arange(0, STEP)[None, :]
    values = tl.load(states + token * stride + columns, columns < tl.where(token < count, INPUTS, 0), 0.0)
    values = values.to(tl.float32)
    if BY_STEP:
        scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-20) / _LARGEST
        tl.store(scales + steps * tl.num_programs(0) + token, scale, steps * STEP < WIDTH)
    else:
        scale = tl.maximum(tl.max(tl.abs(values)), 1e-20) / _LARGEST
        tl.store(scales + token, scale)
    tl.store(codes + token * WIDTH + columns, (values * (1 / scale)).to(tl.float8e4nv), columns < WIDTH)
