"""PTX that dequantizes two 16-bit weights with each instruction, which Triton's own operations don't.

A program takes one word of codes and gives its weights: eight from 32 bits, or two from 16 bits of 8-bit
codes. Each pair stays in one register from its codes to the tensor cores. No program converts a number: it
moves a code's bits into those of a float, and corrects the value with an exact sum or product.

A program's inputs are `codes`, `high` (the top two bits of 6-bit codes), and the factors of each pair's
group. `tests/stand_in/ptx.py` runs the same text on the CPU.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from gguf.quants import IQ4_NL

from formwork.engine.gpu.packed.matrix import FP4_PLACES, Format

_AND_OR, _AND_XOR = 0xEA, 0x6A
"""The truth tables of PTX's `lop3` for `(a & b) | c` and `(a & b) ^ c`."""


class Program(NamedTuple):
    ptx: str
    gain: float
    """The power of two that corrects a matrix product, since the PTX dequantizes weights too small."""


class _Float(NamedTuple):
    """A 16-bit float type: its name in PTX, its mantissa's bits and its exponent's bias."""

    dtype: torch.dtype
    name: str
    mantissa: int
    bias: int
    headroom: int
    """The power of two by which weights can shrink without loss, so that a stored scale does not overflow."""

    def bits(self, value: float) -> int:
        return int(torch.tensor(value, dtype=self.dtype).view(torch.uint16))

    def twice(self, value: float) -> str:
        """Returns the PTX constant that holds a 16-bit float in both halves of a register."""
        return _twice(self.bits(value))


_FLOATS = {
    torch.float16: _Float(torch.float16, "f16x2", 10, 15, 0),
    torch.bfloat16: _Float(torch.bfloat16, "bf16x2", 7, 127, 32),
}
_BIASES = {"fp4": 1, "fp8": 7}


def scale_exponent(form: Format, dtype: torch.dtype) -> int:
    """Returns the power of two that stored scales gain, since the PTX dequantizes weights too small."""
    if dtype not in _FLOATS:
        return 0
    number = _FLOATS[dtype]
    if form.kind == "iq4" and number.headroom:  # Its levels are subnormal numbers.
        return number.bias - 1 + number.mantissa - number.headroom
    return number.bias - _BIASES[form.kind] - number.headroom if form.kind in _BIASES else 0


@cache
def program(form: Format, has_offsets: bool, dtype: torch.dtype) -> Program:
    number, pairs = _FLOATS[dtype], 1 if form.bits == 8 else 4
    fma, exponent = f"fma.rn.{number.name}", scale_exponent(form, dtype)
    codes, high, *factors = (f"${2 * pairs + index}" for index in range(6))
    lines = [".reg .b16 s, o", ".reg .b32 codes, high, a, b, c, d, x, y, zero, one, scale, offset"]
    lines += [f"mov.b32 codes, {codes}", f"mov.b32 high, {high}"]
    # sm_80 has no sum or product of bfloat16 pairs but `fma`. Adding -0 changes nothing.
    lines += [f"mov.b32 zero, {number.twice(-0.0)}", f"mov.b32 one, {number.twice(1)}"]
    # The assembler does what is the same for several pairs once, and takes a register's half at no cost.
    for pair in range(pairs):
        lines += [f"mov.b32 {{s, o}}, {factors[pair]}" if has_offsets else f"mov.b16 s, {factors[pair]}"]
        lines += ["mov.b32 scale, {s, s}", "mov.b32 offset, " + ("{o, o}" if has_offsets else "zero")]
        if form.kind == "iq4" and exponent:
            # The levels are 128 too large. One product gives the offsets for both of the word's groups.
            lines += [f"mov.b32 x, {{{factors[0]}, {factors[2]}}}"]
            lines += [f"mov.b32 y, {number.twice(-(2.0 ** (7 - number.headroom - exponent)))}"]
            lines += [f"{fma} x, x, y, zero", "mov.b32 {s, o}, x"]
            lines += ["mov.b32 offset, " + ("{s, s}" if pair < 2 else "{o, o}")]
        lines += _LEVELS[form.kind](form.bits, pair, number)
        lines += [f"{fma} x, x, scale, offset", f"mov.b32 {{${2 * pair}, ${2 * pair + 1}}}, x"]
    ptx = "{\n" + "".join(f"{line};\n" for line in lines) + "}"
    return Program(ptx, 2.0**number.headroom if exponent else 1.0)


def _twice(bits: int) -> str:
    return f"{bits * 0x10001:#x}"


def _shift(target: str, source: str, left: int) -> str:
    return f"{'shl.b32' if left > 0 else 'shr.u32'} {target}, {source}, {abs(left)}"


def _less(value: float, number: _Float) -> Iterator[str]:
    yield f"mov.b32 y, {number.twice(-value)}"
    yield f"fma.rn.{number.name} x, x, one, y"


def _integer(bits: int, pair: int, number: _Float) -> Iterator[str]:
    """Yields the PTX that dequantizes a pair of integer codes, by placing them in a float's mantissa."""
    unit = 2**number.mantissa
    if bits == 8:
        yield "prmt.b32 a, codes, 0, 0x4140"
    else:
        yield f"shr.u32 a, codes, {4 * pair}"
    mask = 15 if bits < 8 else min(255, unit - 1)
    yield f"lop3.b32 x, a, {_twice(mask)}, {number.twice(unit)}, {_AND_OR}"
    if bits == 6:
        yield "prmt.b32 a, high, 0, 0x4140"
        yield _shift("a", "a", 4 - 2 * pair)
        yield f"lop3.b32 x, a, {_twice(48)}, x, {_AND_OR}"
    if 2**bits <= unit:
        yield from _less(unit + 2 ** (bits - 1), number)
    else:  # bfloat16 has no room for the top bit, so that chooses between taking off 128 and 256.
        yield f"lop3.b32 y, a, {_twice(128)}, {number.twice(-256)}, {_AND_XOR}"
        yield f"fma.rn.{number.name} x, x, one, y"


def _fp4(bits: int, pair: int, number: _Float) -> Iterator[str]:
    """Yields the PTX that dequantizes two FP4 codes, by moving their bits into 16-bit floats."""
    (sign, magnitude), target = FP4_PLACES[pair], number.mantissa - 1
    sign_shift, shift, fields = 15 - sign, target - magnitude, _twice(0x8000 | 7 << target)
    if shift == sign_shift:
        yield _shift("a", "codes", shift)
        yield f"and.b32 x, a, {fields}"
    elif shift >= sign_shift + 3:  # One product makes both shifts, as the two copies don't overlap.
        yield f"and.b32 a, codes, {_twice(1 << sign | 7 << magnitude)}"
        yield f"mul.lo.u32 a, a, {1 << sign_shift | 1 << shift}"
        yield f"and.b32 x, a, {fields}"
    else:
        yield _shift("a", "codes", sign_shift)
        yield f"and.b32 x, a, {_twice(0x8000)}"
        yield _shift("a", "codes", shift)
        yield f"lop3.b32 x, a, {_twice(7 << target)}, x, {_AND_OR}"


def _fp8(bits: int, pair: int, number: _Float) -> Iterator[str]:
    """Yields the PTX that dequantizes two FP8 codes, by moving their bits into 16-bit floats."""
    target = number.mantissa - 3
    yield "prmt.b32 a, codes, 0, 0x4140"
    yield f"mad.lo.u32 x, a, {1 << target}, {_twice(0x8000 - (128 << target))}"
    yield f"and.b32 x, x, {_twice(0x8000 | 127 << target)}"


def _iq4(bits: int, pair: int, number: _Float) -> Iterator[str]:
    """Yields the PTX that dequantizes a pair of IQ4 codes by table lookup.

    `prmt` looks up four codes in eight bytes, and gives 0 for those from 8 on if no byte exceeds 127.

    So the table's negative and positive halves are looked up apart. `a` and `b` get the levels plus 128.
    """
    if pair == 0:
        table = np.abs(IQ4_NL.kvalues).astype(np.uint8).view(np.uint32).tolist()
        # This is 1. Of a table that it knew to be constant, the assembler would load a copy for each `prmt`.
        yield from ("mov.b32 high, %lanemask_eq", "popc.b32 high, high")
        for levels, shift in ("a", 0), ("b", 16):
            yield f"shr.u32 x, codes, {shift}"
            for target, (first, second) in ("c", table[:2]), ("d", table[2:]):
                yield f"mul.lo.u32 y, high, {first:#x}"
                yield f"prmt.b32 {target}, y, {second:#x}, x"
                yield "xor.b32 x, x, 0x8888"
            yield f"sub.u32 {levels}, d, c"
            yield f"add.u32 {levels}, {levels}, 0x80808080"
    # This pair's codes are the nibbles 2 * pair and 2 * pair + 1: see `packing.py`.
    top = 0 if number.headroom else number.bits(2**number.mantissa) >> 8
    yield f"prmt.b32 x, {'ab'[pair // 2]}, {top}, {0x4342 if pair % 2 else 0x4140:#x}"
    if not number.headroom:
        yield from _less(2**number.mantissa + 128, number)


_LEVELS = {"integer": _integer, "fp4": _fp4, "fp8": _fp8, "iq4": _iq4}
"""The function that generates dequantizing PTX, for each kind of quantized weight.

Each leaves one pair's levels in the register `x`.
"""
