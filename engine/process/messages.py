"""The messages between the server and the engine's process.

A *call* is a request to the process, with a number. It gets one `Reply`, and is open until it is closed.
"""

import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from formwork.engine.events import Delta, Event, Finish, Token
from formwork.engine.front import ImageSource
from formwork.engine.images import PromptImages
from formwork.engine.options import EngineOptions
from formwork.engine.request import Request
from formwork.engine.stats import Load, Totals
from formwork.grammar.backends.stats import CompilerStats
from formwork.grammar.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from formwork.engine.engine import Engine

Loader = Callable[[EngineOptions, Callable[[str], None]], "Engine"]
"""A function that loads an engine, such as `load_engine`. It is sent by name, so it must be module-level."""


class Start(NamedTuple):
    options: EngineOptions
    loader: Loader | None
    log_level: int


class Progress(NamedTuple):
    message: str


class Log(NamedTuple):
    record: dict[str, Any]


class Loaded(NamedTuple):
    tokenizer: "PreTrainedTokenizerBase"
    vocabulary: Vocabulary
    options: EngineOptions
    generation_config: Mapping[str, Any]
    max_length: int
    takes_images: bool


class Status(NamedTuple):
    """The engine's state, which its process sends with every batch of events and at intervals."""

    obstacle: str | None
    totals: Totals
    load: Load
    grammar_stats: CompilerStats


class Submit(NamedTuple):
    request: Request


class Encode(NamedTuple):
    """A message that asks the engine's process to encode a prompt's images.

    Its reply is the expanded prompt. The process holds the embeddings until the call is closed.
    """

    prompt: list[int]
    images: Sequence[ImageSource]
    cache_salt: str


class Drain(NamedTuple):
    seconds: float


class Call(NamedTuple):
    number: int
    work: Submit | Encode | Drain


class Close(NamedTuple):
    number: int


@dataclass(frozen=True, eq=False)
class HeldImages(PromptImages):
    """A reference to the images that the engine's process holds for an `Encode` call."""

    number: int = -1


class Failure(NamedTuple):
    """An exception as plain data, to send between processes. Pickling one would lose its arguments."""

    kind: type[Exception]
    arguments: tuple[Any, ...]
    fields: dict[str, Any]

    @classmethod
    def of(cls, error: Exception) -> Self:
        if type(error).__module__.startswith("formwork."):
            return cls(type(error), error.args, vars(error))
        return cls(
            RuntimeError, (f"In the engine's process: {''.join(traceback.format_exception(error))}",), {}
        )

    def error(self) -> Exception:
        error = self.kind.__new__(self.kind, *self.arguments)
        vars(error).update(self.fields)
        return error


class Reply(NamedTuple):
    number: int
    result: Any = None
    failure: Failure | None = None


PackedItem = tuple[Any, ...] | Finish | Failure


class Items(NamedTuple):
    """A message with new stream events, in order, each by the number of its `Submit` call."""

    items: list[tuple[int, PackedItem]]


def pack_item(item: Event | Exception) -> PackedItem:
    """Packs a stream event as a tuple, which is pickled several times as fast as an object."""
    if isinstance(item, Delta):
        tokens = [
            (each.id, each.origin, each.piece, each.logprobs, each.belief, each.replaced)
            for each in item.tokens
        ]
        return item.choice, item.channel, item.text, tokens
    return item if isinstance(item, Finish) else Failure.of(item)


def unpack_item(packed: PackedItem) -> Event | Exception:
    if isinstance(packed, Finish):
        return packed
    if isinstance(packed, Failure):
        return packed.error()
    choice, channel, text, tokens = packed
    return Delta(choice, channel, text, tuple([Token(*token) for token in tokens]))
