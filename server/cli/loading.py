"""Loads a model for a command, with progress on stderr."""

from typing import TYPE_CHECKING, NoReturn

from formwork.engine.errors import ModelRefused
from formwork.engine.opening import open_engine
from formwork.server.heap import collecting_rarely, freeze_heap
from formwork.server.observability.logs import report
from formwork.server.settings import EngineSettings

if TYPE_CHECKING:
    from formwork.engine.front import EngineFront


def fail(message: str) -> NoReturn:
    report(f"formwork: {message}")
    raise SystemExit(1)


@collecting_rarely()
def load(settings: EngineSettings) -> "EngineFront":
    report("Starting Formwork")
    try:
        engine = open_engine(settings.engine_options(), progress=report)
    except ModelRefused as error:
        fail(str(error))
    freeze_heap()
    return engine
