"""The Python bindings of the CPU kernels. cffi reads their structs and functions from the C headers."""

from typing import Any, TypeAlias

from cffi import FFI
from torch import Tensor

from formwork.engine.cpu.compiler import KERNELS
from formwork.engine.cpu.threads import load_threaded

HEADERS = ("linear_api.h", "model.h", "batch.h", "decoder_api.h")
UNITS = ("decoder.c", "linear.c")

Struct: TypeAlias = Any
"""A cffi pointer to one of the structs in the kernels' C headers."""

ffi = FFI()
ffi.cdef("\n".join((KERNELS / header).read_text() for header in HEADERS))


def load_kernels(float32_cache: bool = False) -> Any:
    """Compiles and loads the CPU kernels. A call of one of their functions releases the GIL."""
    flags = ["-DFLOAT32_CACHE"] if float32_cache else []
    return load_threaded([KERNELS / unit for unit in UNITS], flags, ffi.dlopen)


def address(tensor: Tensor) -> Any:
    """A C pointer to a tensor's data. It is the caller's task to keep the tensor alive."""
    return ffi.cast("void *", tensor.data_ptr())
