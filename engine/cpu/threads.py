"""Runs compiled kernels on torch's threads.

The kernels need no OpenMP from the compiler, and Apple's has none. They have no pool of their own either:
torch's threads spin after each of its operations, and would keep a second pool from the cores.
"""

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import torch

from formwork.engine.cpu.compiler import KERNELS, load_compiled
from formwork.engine.errors import NotFusable

T = TypeVar("T")


def load_threaded(sources: Sequence[Path], flags: Sequence[str], load: Callable[[str], T]) -> T:
    """Compiles and loads C sources that run on torch's threads through team.h's `run_team`."""
    try:
        # A lookup goes through the libraries that torch links. GNU's, LLVM's and Intel's OpenMP all have it.
        start = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except AttributeError as error:
        raise NotFusable("this build of torch has no OpenMP threads to run them on") from error

    def lend_threads(path: str) -> T:
        pointer = ctypes.c_void_p.in_dll(ctypes.CDLL(path), "start_threads")
        pointer.value = ctypes.cast(start, ctypes.c_void_p).value
        return load(path)

    return load_compiled([*sources, KERNELS / "team.c"], flags, lend_threads)
