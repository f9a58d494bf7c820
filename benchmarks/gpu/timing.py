"""Times of single calls, and the speed of a device's memory."""

import statistics
import timeit
from collections.abc import Callable

import torch
import triton.testing

_PROBE_BYTES = {"cuda": 1 << 30, "cpu": 1 << 20}
"""On a card, many times its cache."""


def bytes_a_second(device: torch.device) -> float:
    """The better of a plain read and a copy, whose reads and writes both count."""
    source = torch.rand(_PROBE_BYTES[device.type] // 4, device=device)
    target = torch.empty_like(source)
    microseconds = min(device_time(source.sum, device), device_time(lambda: target.copy_(source), device) / 2)
    return source.nbytes / microseconds * 1e6


def device_time(launch: Callable[[], object], device: torch.device) -> float:
    """Median microseconds between CUDA events, with the L2 cache flushed before each launch."""
    if device.type != "cuda":
        return wall_time(launch)
    return 1000 * triton.testing.do_bench(launch, return_mode="median")


def wall_time(call: Callable[[], object]) -> float:
    """Median microseconds, over about a fifth of a second."""
    call()
    repeats = 1 + int(0.2 / timeit.timeit(call, number=1))
    return 1e6 * statistics.median(timeit.repeat(call, number=1, repeat=repeats))
