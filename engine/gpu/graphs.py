"""CUDA graphs of the forward pass, one for each bucket of token counts."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

Pass = Callable[[], Tensor]


def token_buckets(most: int) -> list[int]:
    """Returns the pass sizes that get a CUDA graph, ascending.

    Padding adds at most seven tokens or a quarter.
    """
    buckets = [1]
    while (last := buckets[-1]) < most:
        step = last if last < 8 else max(8, (1 << last.bit_length()) // 8)
        buckets.append(min(last + step, most))
    return buckets


class Recorder:
    """Captures passes as CUDA graphs.

    They share memory, so a result lasts only until the next replay of any of them.
    """

    def __init__(self, device: torch.device) -> None:
        self._on_cuda = device.type == "cuda"
        if self._on_cuda:
            self._pool = torch.cuda.graph_pool_handle()
            self._stream = torch.cuda.Stream(device)

    def capture(self, run: Pass) -> Pass:
        """Captures `run` as a CUDA graph, or raises `RuntimeError`. On the CPU, a replay simply calls it."""
        if not self._on_cuda:
            return run
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            # This also restores the thread's stream, which a capture that fails does not.
            with torch.cuda.stream(self._stream):
                run()  # Compiles the kernels, and gives this stream its cuBLAS workspace.
                _run_without_waiting(run)
                with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                    output = run()
        finally:
            torch.cuda.synchronize()  # After a failure, this stream may still be reading the pass's inputs.
        return partial(_replay, graph, output)


def _replay(graph: torch.cuda.CUDAGraph, output: Tensor) -> Tensor:
    graph.replay()
    return output


def _run_without_waiting(run: Pass) -> None:
    """Runs a forward pass, and raises if it synchronizes with the GPU, which would break graph capture."""
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode(previous)
