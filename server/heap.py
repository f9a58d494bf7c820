"""Keeps the garbage collector away from a loaded model."""

import atexit
import gc


def freeze_heap() -> None:
    """A full collection walks every object of torch and transformers, which would stall many passes."""
    gc.collect()
    gc.freeze()
    atexit.register(gc.unfreeze)
