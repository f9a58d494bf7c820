"""Opens an engine for the server, in this process or in a process of its own."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from formwork.engine.options import EngineOptions

if TYPE_CHECKING:
    from formwork.engine.front import EngineFront


def open_engine(options: EngineOptions, progress: Callable[[str], None] = lambda _: None) -> "EngineFront":
    from formwork.engine.fingerprint import reply_fingerprint

    engine = _load(options, progress)
    engine.fingerprint = reply_fingerprint(options.model_copy(update={"revision": engine.options.revision}))
    return engine


def _load(options: EngineOptions, progress: Callable[[str], None]) -> "EngineFront":
    """Loads the engine: by default in a process of its own for a GPU, and in this one for the CPU.

    On the CPU a pass holds no GIL and takes all the cores, so a second process would only cost memory.
    """
    if options.engine_process == "on" or (options.engine_process == "auto" and _uses_gpu(options)):
        from formwork.engine.process.client import EngineClient

        return EngineClient(options, progress)
    from formwork.engine.loading import load_engine

    return load_engine(options, progress)


def _uses_gpu(options: EngineOptions) -> bool:
    from formwork.engine.models.device import choose_device

    return choose_device(options.device).type != "cpu"
