"""Loads an engine where it serves best: in this process, or in one of its own."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from formwork.engine.options import EngineOptions

if TYPE_CHECKING:
    from formwork.engine.front import EngineFront


def open_engine(options: EngineOptions, progress: Callable[[str], None] = lambda _: None) -> "EngineFront":
    import_libraries()
    from formwork.engine.fingerprint import reply_fingerprint

    engine = _load(options, progress)
    engine.fingerprint = reply_fingerprint(options.model_copy(update={"revision": engine.options.revision}))
    return engine


def import_libraries() -> None:
    """Imports torch and transformers, which takes half of a second start.

    transformers reads the sources of all its models twice to list their names: its own cache misses, as the
    folder is spelled in two ways. Given the first spelling again, it saves a tenth of that start.
    """
    import torch  # noqa: F401
    import transformers
    from transformers.utils import import_utils

    folder, name = Path(transformers.__file__).parent / "models", "create_import_structure_from_path"
    scan: Any = getattr(import_utils, name, None)

    def scan_once(path: str) -> Any:
        return scan(folder if Path(path) == folder / "__init__.py" else path)

    with patch.object(import_utils, name, scan_once, create=True):
        import transformers.models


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
