"""Structured output from open models. Only the names in `__all__` and `formwork.cluster` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from formwork.version import VERSION as __version__

if TYPE_CHECKING:
    from formwork.engine.errors import ModelRefused
    from formwork.server.class_schemas import Quote
    from formwork.server.errors import ApiError
    from formwork.server.extraction.records import ExtractionError, Record
    from formwork.server.library.async_llm import AsyncLLM
    from formwork.server.library.completions import ChatCompletion, ChatCompletionChunk, ParseError
    from formwork.server.library.llm import LLM
    from formwork.server.tuning.tune import tune

__all__ = [
    "LLM",
    "ApiError",
    "AsyncLLM",
    "ChatCompletion",
    "ChatCompletionChunk",
    "ExtractionError",
    "ModelRefused",
    "ParseError",
    "Quote",
    "Record",
    "__version__",
    "tune",
]

# Each is imported on first use, since every subpackage and compile worker imports this file.
_MODULES = {
    "LLM": "server.library.llm",
    "ApiError": "server.errors",
    "AsyncLLM": "server.library.async_llm",
    "ChatCompletion": "server.library.completions",
    "ChatCompletionChunk": "server.library.completions",
    "ExtractionError": "server.extraction.records",
    "ModelRefused": "engine.errors",
    "ParseError": "server.library.completions",
    "Quote": "server.class_schemas",
    "Record": "server.extraction.records",
    "tune": "server.tuning.tune",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
