"""Loads a model for a command, with progress on stderr."""

import atexit
import gc
import sys
from typing import TYPE_CHECKING, NoReturn

from formwork.engine.errors import ModelRefused
from formwork.server.settings import EngineSettings

if TYPE_CHECKING:
    from formwork.engine.engine import Engine


def report(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def fail(message: str) -> NoReturn:
    report(f"formwork: {message}")
    raise SystemExit(1)


def load(settings: EngineSettings) -> "Engine":
    report("Starting Formwork")
    from formwork.engine.loading import load_engine

    try:
        engine = load_engine(settings.engine_options(), progress=report)
    except ModelRefused as error:
        fail(str(error))
    freeze_heap()
    return engine


def freeze_heap() -> None:
    """A full collection walks every object of torch and transformers, which would stall many passes."""
    gc.collect()
    gc.freeze()
    atexit.register(gc.unfreeze)
