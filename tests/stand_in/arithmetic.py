"""bfloat16 and FP8 for Triton's interpreter, which holds them as integers and would compute with those."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, _get_np_dtype

from tests.stand_in import ptx

_TORCH_TYPES = {
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e5: torch.float8_e5m2,
}
_NAMES = {dtype.name for dtype in _TORCH_TYPES}


def _is_narrow(value):
    return isinstance(value, TensorHandle) and value.dtype.scalar.name in _NAMES


def _to_float32(value):
    if not _is_narrow(value):
        return value
    bits = torch.from_numpy(np.array(value.data))
    return TensorHandle(bits.view(_TORCH_TYPES[value.dtype.scalar]).float().numpy(), tl.float32)


def _rounded(value, dtype):
    """Rounds to the nearest value of a narrow float type, as a card does. It saturates FP8."""
    numbers, target = torch.from_numpy(np.array(value.data, np.float32)), _TORCH_TYPES[dtype]
    if target.itemsize == 1:
        numbers = numbers.clamp(torch.finfo(target).min, torch.finfo(target).max)
    bits = numbers.to(target).view(torch.uint8 if target.itemsize == 1 else torch.uint16)
    return TensorHandle(bits.numpy(), dtype)


def _cast(_, value, dtype, rounding=None):
    value, dtype = _to_float32(value), dtype.scalar
    if dtype.name in _NAMES:
        return _rounded(value, dtype)
    return TensorHandle(value.data.astype(_get_np_dtype(dtype)), dtype)


def _through_float32(method, rounds=True):
    def compute(builder, first, *others):
        if not _is_narrow(first):
            return method(builder, first, *others)
        result = method(builder, *map(_to_float32, (first, *others)))
        return _rounded(result, first.dtype.scalar) if rounds and result.data.dtype.kind == "f" else result

    return compute


def install():
    ptx.install()
    builder = InterpreterBuilder
    builder.cast_impl = builder.create_fp_to_fp = _cast
    builder.binary_op, builder.unary_op = map(_through_float32, (builder.binary_op, builder.unary_op))
    builder.create_fma = _through_float32(builder.create_fma)
    builder.create_dot = _through_float32(builder.create_dot, rounds=False)
