"""One thread's billions of multiply-adds a second: the packed formats beside torch's own products.

python -m benchmarks.products

The matrix is as wide as SmolLM2-1.7B, and too large for the CPU's caches. Packed products are called a
panel at a time from Python, which costs them a little. All but the float ones need their inputs rounded
first, which is not timed.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.passes import seconds
from formwork.engine.cpu.library import address, ffi, load_kernels
from formwork.engine.cpu.packed.packer import Packer
from formwork.engine.cpu.packed.readers import Precision

OUTPUTS, INPUTS, GROUP = 32768, 2048, 32
ROWS = (1, 4, 16, 256)
Product = Callable[[Tensor], Callable[[], object]]
"""A function that prepares rows of inputs, and returns the matrix product to time."""


def packed(precision: Precision, weight: Tensor) -> Product:
    kernels = load_kernels()
    packer = Packer(ffi, kernels, precision, None)
    matrix = ffi.new("Matrix *", packer.pack("weight", weight))

    def prepare(inputs: Tensor) -> Callable[[], object]:
        count, room, sums = len(inputs), torch.empty_like(inputs), torch.empty_like(inputs)
        encoded, rows = (
            ffi.new("Input *", (address(room), count))[0],
            ffi.new("int32_t[]", list(range(count))),
        )
        for index, row in enumerate(inputs):
            kernels.encode_row(matrix, address(row), encoded, index)

        def multiply(owners: object = (packer, room)) -> None:
            target = address(sums)
            for panel in range(matrix.panels):
                kernels.multiply_panel(matrix, panel, encoded, rows, count, target)

        return multiply

    return prepare


def onednn_int8(weight: Tensor) -> Product:
    """Builds oneDNN's int8 product. With one scale an output, it can't hold a quantized file's values."""
    reordered = torch.ops.onednn.qlinear_prepack((weight * 20).to(torch.int8), None)
    scales, zeros = torch.ones(OUTPUTS), torch.zeros(OUTPUTS, dtype=torch.int64)
    rest: tuple[object, ...] = (1.0, 0, reordered, scales, zeros, None, 1.0, 0, torch.float32, "none", [], "")
    return lambda inputs: partial(torch.ops.onednn.qlinear_pointwise, inputs.abs().byte(), *rest)


def torch_int4(weight: Tensor) -> Product:
    codes = torch.ops.aten._convert_weight_to_int4pack_for_cpu((weight + 8).int(), 1)
    scales = torch.ones(INPUTS // GROUP, OUTPUTS, 2, dtype=torch.bfloat16)
    multiply = torch.ops.aten._weight_int4pack_mm_for_cpu
    return lambda inputs: partial(multiply, inputs.bfloat16(), codes, GROUP, scales)


def torch_float32(weight: Tensor) -> Product:
    return lambda inputs: partial(torch.nn.functional.linear, inputs, weight)


PRODUCTS: dict[str, Callable[[Tensor], Product]] = {
    "Formwork, 4 bits": partial(packed, "int4"),
    "Formwork, 8 bits": partial(packed, "int8"),
    "Formwork, 16 bits": partial(packed, "16-bit"),
    "oneDNN, 8 bits": onednn_int8,
    "torch, 4 bits": torch_int4,
    "torch, float32": torch_float32,
}


def main() -> None:
    torch.set_num_threads(1)
    weight = torch.randn(OUTPUTS // 16, INPUTS).repeat(16, 1)
    print("| Rows |", " | ".join(map(str, ROWS)), "|\n" + "|---" * (len(ROWS) + 1) + "|")
    for name, build in PRODUCTS.items():
        product = build(weight)
        times = (min(seconds(product(torch.randn(rows, INPUTS)), 0.2)) for rows in ROWS)
        rates = (f"{rows * weight.numel() / time / 1e9:.0f}" for rows, time in zip(ROWS, times, strict=True))
        print(f"| {name} |", " | ".join(rates), "|", flush=True)


if __name__ == "__main__":
    main()
