"""Triton's launcher. It knows when a launch would compile, and keeps each kernel inside its tensors."""

import sys
import threading
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime import interpreter, jit

from tests.stand_in.card import allocation_of, fault, plain_torch, storage_of, thread

_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_interpret = interpreter.InterpretedFunction.run
_interpreting = threading.Lock()
"""The lock around Triton's interpreter, whose state is global."""


class _Compiler:
    def __init__(self):
        self.variants = set()
        self.is_serving = False
        """Whether an engine is serving. A compilation then is a fault, since it would stall every stream."""

    def load(self, kernel, args, kwargs):
        _, specialization, options = _binder(kernel)(*args, **kwargs)
        variant = f"{kernel.__name__}: {dict(zip(kernel.arg_names, specialization, strict=True)) | options}"
        if (key := (thread.card, kernel, variant)) not in self.variants:
            if thread.capture:
                raise fault(f"A kernel is compiled during a capture. {variant}")
            if self.is_serving:
                raise fault(f"A kernel is compiled while serving. {variant}")
            self.variants.add(key)


compiler = _Compiler()
_extents = []
"""The memory of the running kernel's tensors."""


@cache
def _binder(kernel):
    """Triton's own function from a launch's arguments to what the compiled code is specialized for."""
    compiled = jit.JITFunction(kernel.fn, **kernel.kwargs)
    backend = make_backend(GPUTarget("cuda", 90, 32))
    return jit.create_function_from_signature(compiled.signature, compiled.params, backend)


def launch(kernel, *args, grid, warmup, **kwargs):
    """Launches a kernel with the stand-in's checks, in place of `InterpretedFunction.run`."""
    named = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    allocations = {name: allocation_of(value) for name, value in named.items() if isinstance(value, Tensor)}
    for name, allocation in allocations.items():
        if not allocation:
            raise ValueError(f"Pointer argument {name} cannot be accessed from Triton (cpu tensor?)")
        if allocation.card is not thread.card:
            raise fault(
                f"{kernel.__name__} is launched on {thread.card.device}, and {name} is on another card."
            )
    if any(size > limit for size, limit in zip(grid, _GRID_LIMITS, strict=False)):
        raise RuntimeError("Triton Error [CUDA]: invalid argument")
    with plain_torch():
        compiler.load(kernel, args, kwargs)
    moment = thread.card.stream.queue(allocations.values())
    run = partial(_run, kernel, grid)
    if thread.capture:
        thread.capture.record(run, (args, kwargs))
    elif not thread.rehearsing:
        for storage in run(*args, **kwargs):
            storage.allocation.written = moment


def _run(kernel, grid, /, *args, **kwargs):
    """Runs a kernel in the interpreter, and returns the storages that it wrote."""
    storages = [storage_of(value) for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    with _interpreting, plain_torch(), torch.inference_mode():
        _extents[:] = [_Extent(storage) for storage in storages]
        tracer = sys.gettrace()
        sys.settrace(None)  # Coverage would double the interpreter's time.
        try:
            _interpret(kernel, *args, grid=grid, warmup=False, **kwargs)
        finally:
            sys.settrace(tracer)
        return [storage for storage, extent in zip(storages, _extents, strict=True) if extent.is_written]


class _Extent:
    def __init__(self, storage):
        self.start, self.end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        self.is_written = False


def _check_access(pointers, mask, writes):
    addresses = pointers.data[mask.data.astype(bool, copy=False)]
    while addresses.size:  # One access may take its addresses from several tensors.
        low = int(addresses.min())
        extent = next((each for each in _extents if each.start <= low < each.end), None)
        if extent is None:
            raise fault(f"A kernel {'writes' if writes else 'reads'} outside its tensors.")
        extent.is_written |= writes
        addresses = addresses[addresses >= extent.end]


def install():
    builder = interpreter.InterpreterBuilder
    load, store = builder.create_masked_load, builder.create_masked_store

    def checked_load(self, pointers, mask, *rest):
        _check_access(pointers, mask, writes=False)
        return load(self, pointers, mask, *rest)

    def checked_store(self, pointers, value, mask, *rest):
        _check_access(pointers, mask, writes=True)
        return store(self, pointers, value, mask, *rest)

    builder.create_masked_load, builder.create_masked_store = checked_load, checked_store
    interpreter.InterpretedFunction.run = launch
    _save_interpreter_time()


def _save_interpreter_time():
    """Switches off work that Triton's interpreter repeats at every operation to no effect here."""
    patch_language, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch_language(function)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once
    # Without `debug`, it computes each overflow check and then ignores it.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    numpy_type = cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda dtype: (
        numpy_type(dtype.scalar) if not dtype.scalar.is_ptr() else _POINTER
    )


_POINTER = np.dtype(np.uint64)
