"""Milliseconds a forward pass on the CPU, by row count, beside what the machine's limits would allow.

python -m benchmarks.passes [--model MODEL] [--paths generic float32 16-bit int8 int4]
python -m benchmarks.passes --model FILE.gguf
"""

import argparse
import ctypes
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from benchmarks.launch import MODEL
from formwork.engine.cpu.arena import Arena
from formwork.engine.cpu.threads import load_threaded
from formwork.engine.loading import build_runner
from formwork.engine.options import EngineOptions
from formwork.engine.protocols import Runner, Segment
from formwork.engine.weights.checkpoint import open_checkpoint
from formwork.engine.weights.modules import streamed_model


class Variant(NamedTuple):
    settings: dict[str, Any]
    weight_bits: float
    """The bits that a weight takes in memory, with the scales."""
    product_bits: int
    """The width in bits of the weights as they are multiplied, which sets the machine's peak rate."""


VARIANTS = {
    "generic": Variant({"fused": False}, 16, 32),
    "float32": Variant({"dtype": "float32"}, 32, 32),
    "16-bit": Variant({}, 16, 16),
    "int8": Variant({"quantize": "int8"}, 8.5, 8),
    "int4": Variant({"quantize": "int4"}, 5, 4),
}
PRODUCT_BITS = (4, 8, 16, 32)


class Shape(NamedTuple):
    """The shape of a pass: each of `sequences` adds `rows` tokens to its `context`.

    It wants logits for `logit_rows` of them.
    """

    sequences: int
    rows: int
    logit_rows: int
    context: int = 128

    def segments(self, block_size: int) -> list[Segment]:
        span = -(-(self.context + self.rows) // block_size)
        offsets = list(range(self.rows - self.logit_rows, self.rows))
        return [
            Segment([1] * self.rows, self.context, list(range(index * span, (index + 1) * span)), offsets)
            for index in range(self.sequences)
        ]


SHAPES = {
    "1 row": Shape(1, 1, 1),
    "4 rows": Shape(1, 4, 4),
    "8 rows": Shape(1, 8, 8),
    "8 sequences of 1 row": Shape(8, 1, 1),
    "8 sequences of 4 rows": Shape(8, 4, 4),
    "256 rows of a prompt": Shape(1, 256, 1, context=0),
    "1 row after 2,000": Shape(1, 1, 1, context=2000),
    "256 rows after 2,000": Shape(1, 256, 1, context=2000),
}
CACHE_TOKENS = 2304


class Limits(NamedTuple):
    """The machine's peak rates of reading memory and of multiplying, each for a second."""

    bytes: float
    products: dict[int, float]
    """The machine's peak rate of multiplying, by the bits of a weight."""


def seconds(action: Callable[[], object], budget: float) -> list[float]:
    times: list[float] = []
    while sum(times) < budget:
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return times


def measure_limits(before: Limits | None = None) -> Limits:
    """Measures the machine's peak rates. Each is the best so far, since a shared machine drifts."""
    threads = torch.get_num_threads()
    library = load_threaded([Path(__file__).with_name("limits.c")], [], ctypes.CDLL)
    library.multiply_registers.restype = ctypes.c_double
    products = {}
    for bits in PRODUCT_BITS:
        multiply = partial(library.multiply_registers, bits, ctypes.c_long(2_000_000), threads)
        products[bits] = max(multiply() / min(seconds(multiply, 0.1)), before.products[bits] if before else 0)
    memory = Arena().empty(512 << 20, dtype=torch.uint8).fill_(1)
    read = partial(
        library.read_memory, ctypes.c_void_p(memory.data_ptr()), ctypes.c_size_t(len(memory)), threads
    )
    return Limits(max(len(memory) / min(seconds(read, 0.2)), before.bytes if before else 0), products)


class Work:
    """The memory reads and multiplications that a pass can't do without."""

    def __init__(self, model: PreTrainedModel) -> None:
        config = model.config
        self._layers = config.num_hidden_layers
        self._head = model.lm_head.weight.numel()
        self._body = sum(part.weight.numel() for part in model.model.modules() if isinstance(part, nn.Linear))
        self.weights = self._body + self._head
        # For each position that a row sees: a key and a value for each head of each layer.
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self._cached = 2 * self._layers * config.num_key_value_heads * head_dim
        self._attention = 2 * self._layers * config.num_attention_heads * head_dim

    def floor(self, shape: Shape, variant: Variant, limits: Limits) -> float:
        """The least seconds that a forward pass can take: those of its memory reads or its products."""
        cache_bytes = (
            shape.sequences * shape.context * self._cached * (4 if variant.product_bits == 32 else 2)
        )
        reading = (self.weights * variant.weight_bits / 8 + cache_bytes) / limits.bytes
        # Rows without logits skip nearly all of the last layer.
        rows = shape.rows - (shape.rows - shape.logit_rows) / self._layers
        linear = rows * self._body + shape.logit_rows * self._head
        attention = rows * (shape.context + shape.rows / 2) * self._attention
        multiplying = linear / limits.products[variant.product_bits] + attention / limits.products[32]
        return max(reading, shape.sequences * multiplying)


def time_shapes(runner: Runner, budget: float) -> dict[str, float]:
    def run(segments: list[Segment]) -> None:
        runner.logits(runner.forward(segments), None)

    # Memory that was never written reads from one shared page, which would flatter attention.
    size, step = runner.info.block_size, runner.info.step_tokens
    for first in range(0, CACHE_TOKENS, step):
        runner.forward([Segment([1] * step, 0, list(range(first // size, (first + step) // size)), [])])
    return {
        name: statistics.median(seconds(partial(run, shape.segments(size)), budget))
        for name, shape in SHAPES.items()
    }


def report(
    times: dict[str, dict[str, float]], variants: dict[str, Variant], work: Work, limits: Limits
) -> None:
    rates = ", ".join(f"{rate / 1e9:.0f} G at {bits} bits" for bits, rate in limits.products.items())
    print(
        f"{torch.get_num_threads()} threads read {limits.bytes / 1e9:.0f} GB/s. "
        f"Multiply-adds a second: {rates}.\n"
        "Median milliseconds with the whole head, and the floor that those set:\n"
    )
    print("| Pass |", " | ".join(times), "|\n" + "| --- " * (len(times) + 1) + "|")
    for label, shape in SHAPES.items():
        cells = [
            f"{column[label] * 1e3:.1f} ({work.floor(shape, variants[name], limits) * 1e3:.1f})"
            for name, column in times.items()
        ]
        print(f"| {label} |", " | ".join(cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--paths", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--seconds", type=float, default=0.6, help="how long to repeat each shape")
    arguments = parser.parse_args()

    options = EngineOptions(model=arguments.model, device="cpu", kv_cache_tokens=CACHE_TOKENS)
    checkpoint = open_checkpoint(options)
    work = Work(streamed_model(checkpoint))
    variants = {name: VARIANTS[name] for name in arguments.paths}
    if (file := Path(arguments.model)).is_file():
        bits = file.stat().st_size * 8 / work.weights
        variants = {file.stem: Variant({}, bits, min(PRODUCT_BITS, key=lambda size: abs(size - bits)))}
    limits, times = measure_limits(), {}
    for name, variant in variants.items():
        runner = build_runner(checkpoint, options.model_copy(update=variant.settings))
        times[name] = time_shapes(runner, arguments.seconds)
        limits = measure_limits(limits)
    report(times, variants, work, limits)


if __name__ == "__main__":
    main()
