"""Tensors that lie in files, and the refusal of files that can't be read."""

import hashlib
import math
import mmap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from formwork.engine.errors import ModelRefused, first_line


class Unreadable(Exception):
    """Why a file can't be used, as the end of a sentence that `refusing` begins."""


@contextmanager
def refusing(name: str) -> Iterator[None]:
    """Turns any failure into one sentence: the hub and transformers raise many types for a broken model."""
    try:
        yield
    except ModelRefused:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            reason = "it needs to run code from its repository. If you trust that, pass --trust-remote-code"
        else:
            reason = first_line(error) or type(error).__name__
        raise ModelRefused(f"Can't load {name}: {reason.rstrip('.')}.") from error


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
        """A view of a private mapping. Only the pages that are read are resident, until the view is freed."""
        if not self.size:
            return torch.empty(self.shape, dtype=self.dtype)
        skipped = self.offset % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb") as file:
            pages = mmap.mmap(
                file.fileno(), skipped + self.size, access=mmap.ACCESS_COPY, offset=self.offset - skipped
            )
        return torch.frombuffer(pages, dtype=self.dtype, offset=skipped).view(self.shape)


def check_complete(path: Path, tensors: dict[str, FileTensor]) -> None:
    size = path.stat().st_size
    ends = {name: tensor.offset + tensor.size for name, tensor in tensors.items()}
    if beyond := [name for name, end in ends.items() if end > size]:
        raise Unreadable(
            f"{path.name} is cut short at the tensor {min(beyond, key=ends.__getitem__)}, "
            f"with {size:,} of its {max(ends.values()):,} bytes"
        )


def fingerprint_files(paths: Iterable[Path], settings: str) -> str:
    """Changes when a file is replaced or rewritten, and reads none of them."""
    states = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return hashlib.sha256(repr((states, settings)).encode()).hexdigest()
