"""Loads a model for a command, with progress on stderr."""

from typing import TYPE_CHECKING, NoReturn

from formwork.engine.errors import ModelRefused
from formwork.engine.opening import open_engine
from formwork.server.heap import freeze_heap, importing
from formwork.server.observability.logs import report
from formwork.server.settings import EngineSettings

if TYPE_CHECKING:
    from formwork.engine.front import EngineFront


def fail(message: str) -> NoReturn:
    report(f"formwork: {message}")
    raise SystemExit(1)


def load(settings: EngineSettings) -> "EngineFront":
    report("Starting Formwork")
    with importing():
        import torch  # noqa: F401
        import transformers.models  # noqa: F401
    try:
        engine = open_engine(settings.engine_options(), progress=report)
    except ModelRefused as error:
        fail(str(error))
    freeze_heap()
    return engine
