"""Installs the stand-in in this process: as `torch.cuda`, beneath torch's operations, and in Triton."""

import threading
import timeit
from contextlib import nullcontext
from functools import wraps
from types import SimpleNamespace

import torch
import torch.distributed as dist
import triton.testing

# Before there is a card, since transformers would look for CUDA's libraries.
from formwork.engine import loading
from formwork.engine.engine import Engine
from formwork.engine.gpu import build
from formwork.engine.gpu.graphs import Recorder
from formwork.engine.gpu.runner import TritonRunner
from tests.stand_in import arithmetic, collectives, graphs, kernels, operations
from tests.stand_in.card import CARDS, Event, Stream, allocation_of, card_of, host, setting, thread


class _Device:
    """The stand-in for `torch.cuda.device`."""

    def __init__(self, device):
        self._card = card_of(device)

    def __enter__(self):
        self._previous, thread.card = thread.card, self._card

    def __exit__(self, *_):
        thread.card = self._previous


def _set_device(device):
    thread.card = card_of(torch.cuda._get_device_index(device))  # torch's own check of the argument.


def _set_sync_debug_mode(mode):
    host.sync_debug_mode = {"default": 0, "error": 2}.get(mode, mode)


def _reset_peak(device=None):
    card_of(device).peak = card_of(device).allocated


def _free_and_total(device=None):
    card = card_of(device)
    return card.capacity - card.allocated, card.capacity


def _properties(device=None):
    card = card_of(device)
    major, minor = card.capability
    # transformers chooses how to run its experts by the speeds, which are an H100's.
    speeds = {"clock_rate": 1_980_000, "memory_clock_rate": 2_619_000, "memory_bus_width": 5120}
    sizes = {"multi_processor_count": 1, "total_memory": card.capacity}
    return SimpleNamespace(
        name="Stand-in", gcnArchName="Stand-in", major=major, minor=minor, **speeds, **sizes
    )


_CUDA = {
    "is_available": lambda: True,
    "device_count": lambda: len(CARDS),
    "current_device": lambda: thread.card.device.index,
    "set_device": _set_device,
    "device": _Device,
    "get_device_properties": _properties,
    "is_bf16_supported": lambda including_emulation=True: (
        including_emulation or thread.card.capability >= (8, 0)
    ),
    "manual_seed_all": lambda seed: None,
    "Stream": Stream,
    "Event": Event,
    "stream": lambda stream: stream or nullcontext(),
    "current_stream": lambda device=None: card_of(device).stream,
    "synchronize": lambda device=None: card_of(device).synchronize(),
    "get_sync_debug_mode": lambda: host.sync_debug_mode,
    "set_sync_debug_mode": _set_sync_debug_mode,
    "CUDAGraph": graphs.Graph,
    "graph": graphs.capture,
    "graph_pool_handle": graphs.Pool,
    "is_current_stream_capturing": lambda: bool(thread.capture),
    "empty_cache": lambda: None,
    "mem_get_info": _free_and_total,
    "memory_allocated": lambda device=None: card_of(device).allocated,
    "max_memory_allocated": lambda device=None: card_of(device).peak,
    "reset_peak_memory_stats": _reset_peak,
}


def install():
    for name, value in _CUDA.items():
        setattr(torch.cuda, name, value)
    torch.Generator = operations.Generator
    torch.Tensor._make_wrapper_subclass = staticmethod(operations.make_wrapper_subclass)
    torch.Tensor.record_stream = lambda tensor, stream: allocation_of(tensor).recorded.add(stream)
    dist.ProcessGroupNCCL = collectives.ProcessGroupNCCL
    triton.testing.do_bench = lambda launch, **_: 1000 * timeit.timeit(launch, number=1)
    torch.profiler.profile = lambda **_: nullcontext(SimpleNamespace(events=list))
    arithmetic.install()
    kernels.install()
    _watch_every_thread()
    _watch_the_engine()


def _watch_every_thread():
    """Installs the stand-in's torch modes on every new thread, since they belong to a thread."""
    run = threading.Thread.run

    def run_with_modes(self):
        with operations.Functions(), operations.Operations():
            run(self)

    threading.Thread.run = run_with_modes
    operations.Functions().__enter__()
    operations.Operations().__enter__()


def _watch_the_engine():
    """Tells the stand-in which passes only prepare the card, and when a loaded engine serves."""
    # The interpreter would take hours over the largest passes, whose results are not read.
    Recorder.capture = _rehearsed(Recorder.capture)
    TritonRunner._compile_kernels = _rehearsed(TritonRunner._compile_kernels)
    build.spare_device_bytes = _rehearsed(build.spare_device_bytes)
    load, close = loading.load_engine, Engine.__aexit__

    @wraps(load)
    def load_engine(*args, **kwargs):
        kernels.compiler.__init__()  # As in a new process.
        engine = load(*args, **kwargs)
        kernels.compiler.is_serving = True
        return engine

    async def close_engine(*args):
        await close(*args)
        kernels.compiler.is_serving = False

    loading.load_engine, Engine.__aexit__ = load_engine, close_engine


def _rehearsed(function):
    @wraps(function)
    def rehearse(*args, **kwargs):
        with setting(thread, "rehearsing", True):
            return function(*args, **kwargs)

    return rehearse
