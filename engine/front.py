"""The engine's interface for the server, whether the engine runs in the same process or in another."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, Self

from formwork.engine.images import PromptImages
from formwork.engine.options import EngineOptions
from formwork.engine.output.stream import Stream
from formwork.engine.request import Request
from formwork.engine.stats import Load, Totals
from formwork.grammar.backends.stats import CompilerStats
from formwork.grammar.compiler import Compiler
from formwork.grammar.vocabulary import Vocabulary

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import PreTrainedTokenizerBase

STALL_SECONDS = 180
"""The seconds after which a running step counts as hung, and the engine reports itself unhealthy."""


class ImageSource(Protocol):
    """An image of a request that is not decoded yet. It must be picklable."""

    @property
    def digest(self) -> bytes: ...

    def pixels(self) -> "Image":
        """Decodes the image, upright and in RGB.

        The encoder's thread calls it, so one is decoded at a time.
        """


class Vision(Protocol):
    async def encode(
        self, prompt: list[int], images: Sequence[ImageSource], cache_salt: str = ""
    ) -> tuple[list[int], PromptImages]:
        """Encodes a prompt's images.

        Returns the prompt with its image placeholders expanded, and the embeddings.
        """


class EngineFront(Protocol):
    """The engine's interface for the server.

    It serves within `async with`, and all its methods belong to that event loop.
    """

    tokenizer: "PreTrainedTokenizerBase"
    vocabulary: Vocabulary
    options: EngineOptions
    generation_config: Mapping[str, Any]
    """The checkpoint's sampling defaults, under `SamplingParams`' names."""
    fingerprint: str
    """A hash of the loaded weights, adapters, template and settings. `open_engine` sets it."""
    max_length: int
    compiler: Compiler

    @property
    def vision(self) -> Vision | None: ...

    @property
    def obstacle(self) -> str | None:
        """Returns the reason why the engine can't serve, or None if it can."""

    @property
    def healthy(self) -> bool: ...

    @property
    def totals(self) -> Totals: ...

    @property
    def grammar_stats(self) -> CompilerStats: ...

    async def __aenter__(self) -> Self: ...

    async def __aexit__(self, *_: object) -> None: ...

    def load(self) -> Load: ...

    async def submit(self, request: Request) -> Stream:
        """Queues a request and returns its stream of events.

        An invalid request raises here, before any event.
        """

    async def drain(self, seconds: float) -> None:
        """Shuts down gracefully: refuses new requests, and fails those that outlast `seconds`."""
