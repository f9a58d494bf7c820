"""Times of single calls, and the speed of the card's memory."""

import statistics
import timeit
from collections.abc import Callable

import torch
import triton.testing

from benchmarks.gpu.workload import CARD


def bytes_a_second(size: int) -> float:
    """Measures the card's memory speed: the better of a read and a copy, whose writes count too."""
    source = torch.rand(size // 4, device=CARD)
    target = torch.empty_like(source)
    return size / min(device_time(source.sum), device_time(lambda: target.copy_(source)) / 2) * 1e6


def device_time(launch: Callable[[], object]) -> float:
    """Median microseconds between CUDA events, with the L2 cache flushed before each launch."""
    return 1000 * triton.testing.do_bench(launch, return_mode="median")


def wall_time(call: Callable[[], object]) -> float:
    """Returns a call's median wall time in microseconds, over about a fifth of a second."""
    call()
    repeats = 1 + int(0.2 / timeit.timeit(call, number=1))
    return 1e6 * statistics.median(timeit.repeat(call, number=1, repeat=repeats))
