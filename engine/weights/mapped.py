"""Tensors that lie in files, and are mapped into memory when they are read."""

import math
import mmap
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from formwork.engine.weights.files import Unreadable
from formwork.engine.weights.repository import Repository


class StoredTensor(Protocol):
    """A lazy reader of one tensor of a checkpoint."""

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def size(self) -> int:
        """Returns the tensor's stored size in bytes."""

    def __call__(self) -> Tensor: ...


@dataclass(frozen=True)
class FileTensor:
    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __call__(self) -> Tensor:
        """Maps the tensor from its file. Only the pages that are read are resident, until it is freed."""
        if not self.size:
            return torch.empty(self.shape, dtype=self.dtype)
        skipped = self.offset % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb") as file:
            pages = mmap.mmap(
                file.fileno(), skipped + self.size, access=mmap.ACCESS_COPY, offset=self.offset - skipped
            )
        return torch.frombuffer(pages, dtype=self.dtype, offset=skipped).view(self.shape)


@dataclass(frozen=True)
class HubTensor(FileTensor):
    """A tensor of a file that is not downloaded. `path` is the file's name in the repository."""

    repository: Repository

    def __call__(self) -> Tensor:
        data = self.repository.read(self.path.as_posix(), self.offset, self.size)
        if len(data) < self.size:
            raise Unreadable(f"{self.path.name} is cut short")
        return torch.frombuffer(bytearray(data), dtype=self.dtype).view(self.shape)


def check_complete(path: Path, tensors: dict[str, FileTensor]) -> None:
    size = path.stat().st_size
    ends = {name: tensor.offset + tensor.size for name, tensor in tensors.items()}
    if beyond := [name for name, end in ends.items() if end > size]:
        raise Unreadable(
            f"{path.name} is cut short at the tensor {min(beyond, key=ends.__getitem__)}, "
            f"with {size:,} of its {max(ends.values()):,} bytes"
        )
