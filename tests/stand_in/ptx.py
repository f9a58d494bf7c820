"""Inline PTX for Triton's interpreter: the few instructions that the kernels use, as NVIDIA's ISA has them.

Each register is an array with a value for every element. `test_ptx.py` compares the integer instructions
with what compilers make of them. Any other instruction raises.
"""

import re
from functools import cache, reduce
from types import SimpleNamespace

import numpy as np
import torch
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, _get_np_dtype

_WORD = np.uint32


def _lop3(a, b, c, table):
    """Emulates `lop3`: bit `4a + 2b + c` of the table is the result for those three bits."""
    terms = (
        (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        for row in range(8)
        if int(table[0]) >> row & 1
    )
    return reduce(np.bitwise_or, terms, a & 0)


def _prmt(a, b, selectors):
    """Emulates `prmt`: each nibble picks a byte of `a` and `b`, or with its top bit that byte's sign."""
    result = 0
    for place in range(4):
        selector = selectors >> 4 * place
        byte = np.where(selector & 4, b, a) >> 8 * (selector & 3) & 255
        result = result | np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


def _fma(dtype):
    """Emulates `fma` on both halves, with one rounding to the nearest, and with subnormal numbers."""

    def fma(*words):
        a, b, c = (torch.from_numpy(each.copy()).view(dtype).double() for each in np.broadcast_arrays(*words))
        return (a * b + c).to(dtype).view(torch.uint32).numpy()

    return fma


INSTRUCTIONS = {
    "mov.b16": lambda a: a,
    "mov.b32": lambda a: a,
    "and.b32": np.bitwise_and,
    "xor.b32": np.bitwise_xor,
    "shl.b32": np.left_shift,
    "shr.u32": np.right_shift,
    "add.u32": np.add,
    "sub.u32": np.subtract,
    "mul.lo.u32": np.multiply,
    "mad.lo.u32": lambda a, b, c: a * b + c,
    "popc.b32": lambda a: np.unpackbits(a.view(np.uint8)).reshape(-1, 32).sum(1, dtype=_WORD),
    "lop3.b32": _lop3,
    "prmt.b32": _prmt,
    "fma.rn.f16x2": _fma(torch.float16),
    "fma.rn.bf16x2": _fma(torch.bfloat16),
}


@cache
def _parse(text):
    lines = (line.strip() for line in text.strip().removeprefix("{").removesuffix("}").split(";"))
    parts = (line.split(" ", 1) for line in lines if line and not line.startswith(".reg"))
    return [(INSTRUCTIONS[name], re.findall(r"\{.*?\}|[^,\s]+", operands)) for name, operands in parts]


def run(text, registers):
    """Updates the registers, which are flat arrays of uint32 by name."""

    def read(operand):
        if operand.startswith("{"):
            low, high = map(read, operand[1:-1].split(", "))
            return low | high << 16
        return np.array([int(operand, 0)], _WORD) if operand[0].isdigit() else registers[operand]

    for compute, (target, *sources) in _parse(text):
        value = compute(*map(read, sources))
        if target.startswith("{"):
            registers.update(zip(target[1:-1].split(", "), (value & 0xFFFF, value >> 16), strict=True))
        else:
            registers[target] = value


def _inline_asm(_, text, constraints, values, types, is_pure, pack):
    assert pack == 1
    shape, sizes = values[0].data.shape, [{"h": 2, "r": 4}[each[-1]] for each in constraints.split(",")]
    dtypes = [each.scalar for each in types]
    assert sizes == [each.primitive_bitwidth // 8 for each in dtypes] + [
        each.data.itemsize for each in values
    ]
    registers = {"%lanemask_eq": _WORD(1) << np.arange(values[0].data.size, dtype=_WORD) % 32}
    for number, value in enumerate(values, len(types)):
        registers[f"${number}"] = value.data.flatten().view(f"u{value.data.itemsize}").astype(_WORD)
    run(text, registers)
    results = [
        TensorHandle(
            registers[f"${number}"].astype(f"u{size}").view(_get_np_dtype(dtype)).reshape(shape), dtype
        )
        for number, (dtype, size) in enumerate(zip(dtypes, sizes, strict=False))
    ]
    return SimpleNamespace(get_result=results.__getitem__)


def install():
    InterpreterBuilder.create_inline_asm = _inline_asm
