"""Copies between host and device that never make the host wait."""

import threading
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from formwork.grammar.protocols import Bitmask


def staged(array: NDArray, device: torch.device) -> Tensor:
    """Returns an array as a tensor, in pinned memory for a GPU, so that the host needn't await its upload."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: NDArray, device: torch.device) -> Tensor:
    return staged(array, device).to(device, non_blocking=True)


def download(tensor: Tensor) -> Callable[[], NDArray]:
    """Starts copying a tensor to the host. Returns a function that waits for it, on any thread."""
    if not tensor.is_cuda:
        return tensor.numpy
    host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    host.copy_(tensor, non_blocking=True)
    done = torch.cuda.Event()
    done.record(torch.cuda.current_stream(tensor.device))

    def wait() -> NDArray:
        done.synchronize()
        return host.numpy()

    return wait


class MaskBuffer:
    """Host memory in which bitmasks are filled, and their upload to the device. It is built on first use."""

    def __init__(self, device: torch.device, vocab_size: int) -> None:
        self._device = device
        self._words = -(-vocab_size // 32)
        self._lock = threading.Lock()
        self._host: Bitmask | None = None
        self._stream: torch.cuda.Stream | None = None

    def rows(self, count: int) -> Bitmask:
        with self._lock:
            if self._host is None or len(self._host) < count:
                shape = (1 << count.bit_length(), self._words)
                pinned = self._device.type == "cuda"
                self._host = torch.zeros(shape, dtype=torch.int32, pin_memory=pinned).numpy()
            return self._host[:count]

    def upload(self, bits: Bitmask) -> Tensor:
        """Starts copying bitmasks to the device.

        `bits` must not change until the step's result has been read.
        """
        host = torch.from_numpy(np.ascontiguousarray(bits))
        if self._device.type != "cuda":
            return host
        # On a stream of its own, the copy overlaps the forward pass that is still running.
        if self._stream is None:
            self._stream = torch.cuda.Stream(self._device)
        with torch.cuda.stream(self._stream):
            uploaded = host.to(self._device, non_blocking=True)
        main = torch.cuda.current_stream(self._device)
        main.wait_stream(self._stream)
        uploaded.record_stream(main)
        return uploaded
