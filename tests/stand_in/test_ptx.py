"""The emulated PTX against compilers, which compute an instruction whose operands are constants."""

import random
import re
import subprocess

import numpy as np
import pytest
import triton
from triton._C.libtriton import llvm

from tests.stand_in import ptx

LIMITS = {
    "mad.lo.u32": (2**32, 2**32, 2**32),
    "popc.b32": (2**32,),
    **dict.fromkeys(("shl.b32", "shr.u32"), (2**32, 32)),
    **dict.fromkeys(("and.b32", "xor.b32", "add.u32", "sub.u32", "mul.lo.u32"), (2**32, 2**32)),
}
"""The exclusive upper bound of each operand, by instruction."""
KERNEL = """.visible .entry case{number}(.param .u64 output) {{
    .reg .b32 x; .reg .b64 address;
    ld.param.u64 address, [output]; {line}; st.global.b32 [address], x; ret;
}}
"""


def assemble(lines, folder):
    """The constant that each line leaves in `x`."""
    kernels = (KERNEL.format(number=number, line=line) for number, line in enumerate(lines))
    source, binary, tools = folder / "cases.ptx", folder / "cases.cubin", triton.knobs.nvidia
    source.write_text(".version 7.8\n.target sm_80\n.address_size 64\n" + "".join(kernels))
    subprocess.run([tools.ptxas.path, "-arch=sm_80", source, "-o", binary], check=True)
    listing = subprocess.check_output([tools.nvdisasm.path, "-c", binary], text=True)
    results = {}
    for number, body in re.findall(r"^\.text\.case(\d+):(.*?)EXIT", listing, re.M | re.S):
        stored = re.search(r"STG\S* \S+, (R\w+)", body)[1]
        constant = stored != "RZ" and re.search(rf"MOV\S* {stored}, (?:RZ, RZ, )?(-?0x\w+) ;", body)[1]
        results[int(number)] = int(constant or "0", 0) % 2**32
    return [results[number] for number in range(len(lines))]


def emulate(line):
    registers = {}
    ptx.run(line, registers)
    assert registers["x"].dtype == np.uint32
    return registers["x"].item()


def test_arithmetic_against_nvidias_assembler(tmp_path):
    others = ("mov", "fma", "lop3", "prmt")
    assert LIMITS.keys() == {name for name in ptx.INSTRUCTIONS if not name.startswith(others)}
    draw = random.Random(0).randrange
    lines = [
        f"{name} x, {', '.join(hex(draw(limit)) for limit in limits)}"
        for name, limits in LIMITS.items()
        for _ in range(3)
    ]
    assert dict(zip(lines, assemble(lines, tmp_path), strict=True)) == {line: emulate(line) for line in lines}


@pytest.mark.skipif("canonicalize_gep" not in llvm.translate_to_asm.__doc__, reason="needs a later Triton")
def test_prmt_against_llvm():
    cases = np.random.default_rng(0).integers(2**32, size=(50, 3)).tolist()
    source = "declare i32 @llvm.nvvm.prmt(i32, i32, i32)\n" + "".join(
        f"define i32 @f{n}() {{ %x = call i32 @llvm.nvvm.prmt(i32 {a}, i32 {b}, i32 {c}) ret i32 %x }}\n"
        for n, (a, b, c) in enumerate(np.array(cases, np.uint32).view(np.int32).tolist())
    )
    llvm.init_targets()
    text = llvm.translate_to_asm(source, "nvptx64-nvidia-cuda", "sm_80", "+ptx78", [], False, False, False)
    folded = [int(each) % 2**32 for each in re.findall(r"\[func_retval0\], (-?\d+);", text)]
    assert folded == [emulate(f"prmt.b32 x, {a}, {b}, {c}") for a, b, c in cases]


def test_lop3_as_the_isa_defines_it():
    """A function's table is its result for 0xF0, 0xCC and 0xAA."""
    assert all(emulate(f"lop3.b32 x, 0xF0, 0xCC, 0xAA, {table}") & 255 == table for table in range(256))
