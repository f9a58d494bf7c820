"""Counts the machine instructions that the packed products spend on a weight. It needs no GPU.

    python -m benchmarks.instructions [--formats awq ...] [--architectures 80 ...] [--tokens 16 ...]

Each product is compiled as its launcher would on that card, and disassembled with Triton's `nvdisasm`. The
main loop is the shortest one that holds the tensor cores' instructions. Every instruction in it counts:
loads, addresses, barriers and the products themselves. The figure is their number, times the program's
threads, over the weights that the program reads in one round. So work that two warps repeat counts twice.
It is no time: instructions differ in cost, and memory may be the limit.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from formwork.engine.gpu import support
from formwork.engine.gpu.packed import products
from formwork.engine.gpu.packed.matrix import STEP, Format, PackedMatrix
from formwork.engine.gpu.packed.pairs import scale_exponent

MOST = 4.0
"""The target for GPU instructions per 4-bit weight. An H100 can issue 5.6 while it reads one."""
FORMATS = {
    "awq": (Format("integer", 4, 128), 2),
    "q4_k": (Format("integer", 4, 32), 2),
    "q4_0": (Format("integer", 4, 32), 1),
    "mxfp4": (Format("fp4", 4, 32), 1),
    "nvfp4": (Format("fp4", 4, 16), 1),
    "iq4": (Format("iq4", 4, 32), 1),
    "q6_k": (Format("integer", 6, 16), 1),
    "q8_0": (Format("integer", 8, 32), 1),
    "fp8": (Format("fp8", 8, 128), 2),
}
"""The quantization formats whose kernels are measured, each with its scale factors per group.

GPTQ is like `awq`, and int4 like `q4_k`.
"""
_INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(?:@!?U?P\w+\s+)?([\w.]+)(.*);")


class Launch(NamedTuple):
    kernel: Any
    settings: dict[str, Any]


@contextmanager
def compiling_for(architecture: int) -> Iterator[list[Launch]]:
    """Makes Triton compile kernels for a GPU architecture instead of launching them. Yields the list."""
    target = GPUTarget("cuda", architecture, 32)
    backend, launches = make_backend(target), []

    def compile_instead(kernel: Any, *args: Any, grid: Any, warmup: bool, **settings: Any) -> None:
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *source = kernel._pack_args(backend, settings, *bind(*args, **settings))
        launches.append(
            Launch(triton.compile(ASTSource(kernel, *source), target, options.__dict__), settings)
        )

    with (
        patch.object(JITFunction, "run", compile_instead),
        patch.object(support, "capability", lambda _: divmod(architecture, 10)),
    ):
        yield launches


def read_binary(kernel: Any, tool: str, *flags: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        command = [getattr(triton.knobs.nvidia, tool).path, *flags, binary.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def main_loop(listing: str) -> list[str]:
    """Returns the opcodes of a kernel's main loop: from a backward branch's target to that branch."""
    opcodes: list[str] = []
    labels, loops = {}, []
    for line in listing.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(opcodes)
        elif instruction := _INSTRUCTION.match(line):
            opcodes.append(instruction[1])
            target = re.search(r"\.L_x_\d+", instruction[2])
            if instruction[1].startswith("BRA") and target and target[0] in labels:
                loops.append(opcodes[labels[target[0]] :])
    return min((loop for loop in loops if any("MMA" in opcode for opcode in loop)), key=len)


def per_weight(launch: Launch) -> Counter[str]:
    """Counts the instructions per weight in a matrix kernel's main loop, by opcode."""
    kernel, settings = launch
    loop = main_loop(read_binary(kernel, "nvdisasm", "-c"))
    # The products in the loop show that it is the right one, and that it is not unrolled. A product of
    # shape M x N x K takes one warp, or four on Hopper.
    sums = 0.0
    for opcode in loop:
        if shape := re.match(r"HGMMA\.64x(\d+)x16", opcode):
            sums += 64 * int(shape[1]) * 16 / 128
        elif opcode.startswith("HMMA.16816"):
            sums += 16 * 8 * 16 / 32
    threads, tile = 32 * kernel.metadata.num_warps, settings["ROWS"] * STEP
    if sums * threads != tile * settings["TOKENS"]:
        raise ValueError(f"The main loop of {kernel.name} does not hold one step's products")
    counts = Counter(opcode.split(".")[0] for opcode in loop)
    return Counter({opcode: count * threads / tile for opcode, count in counts.items()})


def empty_matrix(name: str, dtype: torch.dtype, rows: int = 256, inputs: int = 4096) -> PackedMatrix:
    form, width = FORMATS[name]
    codes = torch.empty(rows, inputs * form.bits // 8, dtype=torch.uint8)
    factors = torch.empty(rows, inputs // form.group, width, dtype=dtype)
    return PackedMatrix(form, inputs, codes, factors, scale_exponent(form, dtype))


def compile_product(name: str, architecture: int, tokens: int, dtype: torch.dtype, experts: bool) -> Launch:
    matrix, states = empty_matrix(name, dtype), torch.empty(tokens, 4096, dtype=dtype)
    with compiling_for(architecture) as launches:
        if experts:
            order, tiles = torch.empty(tokens, dtype=torch.int32), torch.empty(1, 3, dtype=torch.int32)
            grouping, shares = products.Grouping(order, tiles, tokens), torch.empty(tokens)
            products.multiply_experts(states, matrix, 2, states.new_empty(len(matrix)), grouping, shares)
        else:
            products.multiply(states, matrix)
    return launches[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--architectures", nargs="+", type=int, default=[80, 89, 90])
    parser.add_argument("--tokens", nargs="+", type=int, default=[16, 32, 64, 128])
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--experts", action="store_true", help="count the experts' kernel")
    parser.add_argument("--opcodes", action="store_true", help="show what the instructions are")
    options, missed = parser.parse_args(), False
    print(f"Triton {triton.__version__}, {options.dtype}")
    print("format  card   tokens  tile  instructions a weight")
    for name, architecture, tokens in product(options.formats, options.architectures, options.tokens):
        launch = compile_product(name, architecture, tokens, getattr(torch, options.dtype), options.experts)
        counts = per_weight(launch)
        over = FORMATS[name][0].bits == 4 and counts.total() > MOST
        missed |= over
        line = f"{name:7} sm_{architecture} {tokens:7} {launch.settings['TOKENS']:5}  {counts.total():.2f}"
        line += f"  over {MOST:g}" * over
        if options.opcodes:
            line += "  " + " ".join(f"{opcode} {count:.2f}" for opcode, count in counts.most_common(12))
            usage = re.findall(r"(?:REG|STACK):\d+", read_binary(launch.kernel, "cuobjdump", "-res-usage"))
            line += f"  {' '.join(usage)} SHARED:{launch.kernel.metadata.shared}"
        print(line, flush=True)
    return missed


if __name__ == "__main__":
    sys.exit(main())
