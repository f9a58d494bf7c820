"""Allocates memory at fixed addresses for the CPU kernels."""

import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor

ALIGNMENT = 64
CHUNK_BYTES = 256 << 20


class Arena:
    """An arena allocator, whose tensors live as long as it does, so that C may keep their addresses.

    Pages are committed when first written, and are huge pages where the system allows.
    """

    def __init__(self) -> None:
        self._chunks: list[Tensor] = []
        self._used = 0

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if not self._chunks or self._used + size > len(self._chunks[-1]):
            self._chunks.append(_map(max(size, CHUNK_BYTES)))
            self._used = 0
        start = self._used
        self._used += -(-size // ALIGNMENT) * ALIGNMENT
        return self._chunks[-1][start : start + size].view(dtype).view(shape)

    def copy(self, tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.empty(*tensor.shape, dtype=dtype).copy_(tensor)


def prefer_huge_pages(memory: mmap.mmap) -> None:
    """Asks for huge pages, since a pass streams through all weights and would miss the TLB often."""
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)


def _map(size: int) -> Tensor:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    prefer_huge_pages(memory)
    return torch.frombuffer(memory, dtype=torch.uint8)
