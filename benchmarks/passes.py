"""Milliseconds a forward pass on the CPU, by row count, beside what the machine's limits would allow.

python -m benchmarks.passes [--model MODEL] [--paths generic float32 16-bit int8]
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

from formwork.engine.cpu.arena import Arena
from formwork.engine.cpu.library import load
from formwork.engine.models.build import build_runner
from formwork.engine.models.loading import load_model
from formwork.engine.options import EngineOptions
from formwork.engine.protocols import Runner, Segment

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Variant(NamedTuple):
    settings: dict[str, Any]
    weight_bytes: int
    float_products: bool


VARIANTS = {
    "generic": Variant({"fused": False}, 2, True),
    "float32": Variant({"dtype": "float32"}, 4, True),
    "16-bit": Variant({}, 2, False),
    "int8": Variant({"quantize": "int8"}, 1, False),
}


class Shape(NamedTuple):
    """Each of `sequences` adds `rows` tokens to its `context`, and wants logits for `logit_rows` of them."""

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
    "16 sequences of 1 row": Shape(16, 1, 1),
    "16 sequences of 4 rows": Shape(16, 4, 4),
    "256 rows of a prompt": Shape(1, 256, 1, context=0),
    "1 row after 2,000": Shape(1, 1, 1, context=2000),
    "256 rows after 2,000": Shape(1, 256, 1, context=2000),
}
CACHE_TOKENS = 2560


class Limits(NamedTuple):
    """Each is a rate a second."""

    bytes: float
    float_products: float
    integer_products: float


def seconds(action: Callable[[], object], budget: float) -> list[float]:
    times: list[float] = []
    while sum(times) < budget:
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return times


def measure_limits() -> Limits:
    threads = torch.get_num_threads()
    memory = Arena().empty(512 << 20, dtype=torch.uint8).fill_(1)
    rates = []
    for bits in (32, 16):
        library = load(Path(__file__).with_name("limits.c"), f"-DWEIGHT_BITS={bits}")
        library.multiply_registers.restype = ctypes.c_double
        multiply = partial(library.multiply_registers, ctypes.c_long(2_000_000), threads)
        rates.append(multiply() / min(seconds(multiply, 0.3)))
    read = partial(
        library.read_memory, ctypes.c_void_p(memory.data_ptr()), ctypes.c_size_t(len(memory)), threads
    )
    return Limits(len(memory) / min(seconds(read, 0.3)), *rates)


class Work:
    """What a pass can't do without."""

    def __init__(self, model: PreTrainedModel) -> None:
        config = model.config
        self._layers = config.num_hidden_layers
        self._head = model.lm_head.weight.numel()
        self._body = sum(part.weight.numel() for part in model.model.modules() if isinstance(part, nn.Linear))
        # For each position that a row sees: a key and a value for each head of each layer.
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self._cached = 2 * self._layers * config.num_key_value_heads * head_dim
        self._attention = 2 * self._layers * config.num_attention_heads * head_dim

    def floor(self, shape: Shape, variant: Variant, limits: Limits) -> float:
        """The seconds that reading memory or multiplying takes, whichever is longer."""
        cache_bytes = shape.sequences * shape.context * self._cached * (4 if variant.float_products else 2)
        reading = ((self._body + self._head) * variant.weight_bytes + cache_bytes) / limits.bytes
        # Rows without logits skip nearly all of the last layer.
        rows = shape.rows - (shape.rows - shape.logit_rows) / self._layers
        linear = rows * self._body + shape.logit_rows * self._head
        attention = rows * (shape.context + shape.rows / 2) * self._attention
        rate = limits.float_products if variant.float_products else limits.integer_products
        return max(reading, shape.sequences * (linear / rate + attention / limits.float_products))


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


def report(times: dict[str, dict[str, float]], work: Work, limits: Limits) -> None:
    print(
        f"{torch.get_num_threads()} threads read {limits.bytes / 1e9:.0f} GB/s, and do "
        f"{limits.float_products / 1e9:.0f} G fp32 or {limits.integer_products / 1e9:.0f} G int16 "
        "multiply-adds a second.\nMedian milliseconds with the whole head, and the floor that those set:\n"
    )
    print("| Pass |", " | ".join(times), "|\n" + "| --- " * (len(times) + 1) + "|")
    for label, shape in SHAPES.items():
        cells = [
            f"{column[label] * 1e3:.1f} ({work.floor(shape, VARIANTS[name], limits) * 1e3:.1f})"
            for name, column in times.items()
        ]
        print(f"| {label} |", " | ".join(cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--paths", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--seconds", type=float, default=0.6, help="how long to repeat each shape")
    arguments = parser.parse_args()

    readings, times = [measure_limits()], {}
    for name in arguments.paths:
        options = EngineOptions(
            model=arguments.model, device="cpu", kv_cache_tokens=CACHE_TOKENS, **VARIANTS[name].settings
        )
        model = load_model(options, lambda _: None)
        work = Work(model)
        times[name] = time_shapes(build_runner(model, options), arguments.seconds)
        readings.append(measure_limits())
    # A shared machine's speed drifts, and a limit is the best that it did.
    report(times, work, Limits(*map(max, zip(*readings, strict=True))))


if __name__ == "__main__":
    main()
