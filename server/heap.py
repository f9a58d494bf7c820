"""Keeps the garbage collector away from a loaded model."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """Turns the garbage collector off for a block of imports, and then freezes the objects that they made."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)
        gc.enable()


def freeze_heap() -> None:
    """Keeps the garbage collector from visiting the objects that exist now.

    A full collection walks every object of torch and transformers, which would stall many passes.
    """
    gc.collect()
    gc.freeze()
    atexit.register(gc.unfreeze)
