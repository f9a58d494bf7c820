"""Loads a model for a command, with progress on stderr."""

from typing import TYPE_CHECKING, NoReturn

from formwork.engine.errors import ModelRefused
from formwork.server.heap import freeze_heap
from formwork.server.observability.logs import report
from formwork.server.settings import EngineSettings

if TYPE_CHECKING:
    from formwork.engine.engine import Engine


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
