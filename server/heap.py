"""Keeps the garbage collector away from a loaded model."""

import atexit
import gc


def freeze_heap() -> None:
    """Keeps the garbage collector from visiting the objects that exist now.

    A full collection walks every object of torch and transformers, which would stall many passes.
    """
    gc.collect()
    gc.freeze()
    atexit.register(gc.unfreeze)
