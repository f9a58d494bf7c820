"""`torch._scaled_mm` on a card, with the rules of torch's `ScaledBlas.cpp` and of cuBLAS."""

import torch

from tests.stand_in.card import fault, thread

BLOCK = 128


def scaled_mm(a, b, a_scales, b_scales, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False):
    """Emulates `torch._scaled_mm`, for scales by row and for blocks of 1 x 128 with 128 x 128."""
    assert (bias, scale_result, use_fast_accum) == (None, None, False)
    # torch's own check of the shapes, types and strides, which it makes for CUDA's sake.
    torch._scaled_mm(*(each.to("meta") for each in (a, b, a_scales, b_scales)), out_dtype=out_dtype)
    (rows, inputs), outputs = a.shape, b.shape[1]
    if thread.card.capability < (8, 9):
        raise RuntimeError("torch._scaled_mm is only supported with compute capability 8.9 or later")
    if any(each.data_ptr() % 16 for each in (a, b, a_scales, b_scales)):
        raise RuntimeError("CUDA error: misaligned address")
    if a_scales.shape[1] == 1:
        if out_dtype != torch.bfloat16:
            raise RuntimeError("Only bf16 high precision output types are supported for row-wise scaling")
    else:
        if thread.card.capability[0] != 9 or rows % 4:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED")
        if a_scales.stride() != (1, rows) or not b_scales.T.is_contiguous():
            raise RuntimeError("Invalid scaling configuration")
        if len(b_scales) % 4:
            raise fault("cuBLAS reads a row of block scales in fours, and this one is not padded.")
        a_scales = a_scales.repeat_interleave(BLOCK, 1)[:, :inputs]
        b_scales = b_scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:inputs, :outputs]
    return ((a.float() * a_scales) @ (b.float() * b_scales)).to(out_dtype)
