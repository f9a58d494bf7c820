"""Keeps the garbage collector away from a loaded model."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

START_THRESHOLD = 200_000
"""New objects between collections, where Python's default is some hundreds."""


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """For a start: imports make many objects and little garbage, so collections only waste time."""
    usual = gc.get_threshold()
    gc.set_threshold(START_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def freeze_heap() -> None:
    """Keeps the garbage collector from visiting the objects that exist now.

    A full collection walks every object of torch and transformers, which would stall many passes.
    """
    gc.collect()
    gc.freeze()
    atexit.register(gc.unfreeze)
