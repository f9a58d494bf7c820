"""Times forward passes over random tokens, without sampling, in Formwork and in llama.cpp."""

import json
import random
import statistics
import subprocess
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from formwork.engine.cache.specs import StatePlan
from formwork.engine.loading import build_runner
from formwork.engine.options import EngineOptions
from formwork.engine.protocols import Runner, Segment
from formwork.engine.weights.checkpoint import open_checkpoint

PROMPT_TOKENS = {1: 256, 8: 64}
"""Each sequence's prompt length in tokens, by the number of sequences."""
DECODE_PASSES = 16
VERIFY_AFTER, VERIFIED, REJECTED = 32, 8, 4
CONTEXT = 512


class Speeds(NamedTuple):
    """Prefill and decode throughput in tokens a second, summed over all sequences."""

    prompt: float
    decode: float


class Figures(NamedTuple):
    speeds: dict[int, Speeds]
    verify_cost: float
    """The time to verify a speculative draft, relative to a forward pass of one token."""
    dense_verify_cost: float
    resident_bytes: int
    """The resident memory that running one sequence adds to the idle process, caches included."""


class _Sequence:
    """A synthetic sequence for timing forward passes, with its own KV blocks and recurrent state."""

    def __init__(self, runner: Runner, index: int) -> None:
        self._info, self._index = runner.info, index
        count = CONTEXT // runner.info.block_size
        self._blocks = list(range(index * count, (index + 1) * count))
        self._computed = self._committed = 0

    def next(self, count: int, rejected: int = 0) -> Segment:
        """Returns the sequence's input to its next forward pass, of `count` random tokens.

        With `rejected`, they are a speculative draft, and that many of them are rolled back.
        """
        start, state = self._computed, None
        commit = start + 1 if rejected else start + count
        if self._info.recurrent:
            source = self._index if self._committed else None
            state = StatePlan(source, self._committed, ((commit, self._index),), self._index, commit)
        self._computed, self._committed = start + count - rejected, commit
        tokens = random.choices(range(self._info.vocab_size), k=count)
        offsets = list(range(0 if rejected else count - 1, count))
        return Segment(tokens, start, self._blocks, offsets, (self._blocks,) * len(self._info.windows), state)


def measure_formwork(gguf: Path, dense_gguf: Path, threads: int) -> Figures:
    """Measures Formwork's speed and memory on a GGUF file. Call it in a fresh process."""
    torch.set_num_threads(threads)
    idle = psutil.Process().memory_info().rss
    runner = _load(gguf)
    # llama-batched-bench warms up with as many.
    _seconds(runner, [[_Sequence(runner, 0).next(16)]])
    speeds, resident = {}, {}
    for count, length in PROMPT_TOKENS.items():
        sequences = [_Sequence(runner, index) for index in range(count)]
        share = runner.info.step_tokens // length
        chunks = ([each.next(length) for each in sequences[i : i + share]] for i in range(0, count, share))
        prompt = _seconds(runner, chunks)
        decode = _seconds(runner, ([each.next(1) for each in sequences] for _ in range(DECODE_PASSES)))
        speeds[count] = Speeds(count * length / prompt, count * DECODE_PASSES / decode)
        resident[count] = psutil.Process().memory_info().rss - idle
    # In turn, since a shared machine's memory bandwidth drifts by more than the two models differ.
    costs = zip(_verify_costs(runner), _verify_costs(_load(dense_gguf)), strict=True)
    own, dense = map(statistics.median, zip(*costs, strict=True))
    return Figures(speeds, own, dense, resident[1])


def _load(gguf: Path) -> Runner:
    most = max(PROMPT_TOKENS)
    options = EngineOptions(
        model=str(gguf), device="cpu", max_running=most, kv_cache_tokens=most * CONTEXT, weight_cache_gb=0
    )
    runner = build_runner(open_checkpoint(options), options)
    if not runner.info.description.startswith("fused"):
        raise SystemExit(f"{gguf} doesn't run on the fused layers.")
    return runner


def _seconds(runner: Runner, passes: Iterable[list[Segment]]) -> float:
    start = time.perf_counter()
    for segments in passes:
        runner.logits(runner.forward(segments), None)
    return time.perf_counter() - start


def _verify_costs(runner: Runner) -> Iterator[float]:
    """Yields the time to verify a speculative draft, relative to a forward pass of one token."""
    plain, drafting = _Sequence(runner, 0), _Sequence(runner, 1)
    _seconds(runner, [[plain.next(VERIFY_AFTER), drafting.next(VERIFY_AFTER)]])
    for _ in range(DECODE_PASSES):
        yield _seconds(runner, [[drafting.next(VERIFIED, REJECTED)]]) / _seconds(runner, [[plain.next(1)]])


def measure_peer(binary: Path, gguf: Path, threads: int) -> dict[int, Speeds]:
    """Measures llama.cpp's speed on a GGUF file. `binary` is its llama-batched-bench."""
    speeds = {}
    for count, length in PROMPT_TOKENS.items():
        flags = (
            f"-t {threads} -tb {threads} -c {count * CONTEXT} -npp {length} -ntg {DECODE_PASSES} -npl {count}"
        )
        command = [str(binary), "-m", str(gguf), *flags.split(), "--output-format", "jsonl"]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        result = json.loads(output[output.index("{") : output.rindex("}") + 1])
        speeds[count] = Speeds(result["speed_pp"], result["speed_tg"])
    return speeds
