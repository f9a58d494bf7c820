"""Data types for a prompt's image embeddings and their positions."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class ImageSpan:
    """A run of the prompt's tokens whose embeddings come from an image."""

    start: int
    embeddings: "Tensor"
    """The image's embeddings, of shape (tokens, width), as the first layer reads them."""
    digest: bytes
    """The image's hash, which goes into the prefix cache's hash of every block that the image touches."""
    deepstack: "tuple[Tensor, ...]" = ()
    """Further embeddings of the image. Number `i` is added to the span's hidden states after layer `i`."""

    @property
    def end(self) -> int:
        return self.start + len(self.embeddings)

    def overlaps(self, start: int, end: int) -> bool:
        return self.start < end and start < self.end


@dataclass(frozen=True, eq=False)
class PromptImages:
    spans: tuple[ImageSpan, ...]
    bidirectional: Literal["all", "sliding"] | None = None
    """The layers in which an image's tokens attend to each other both ways.

    If there are any, a prefill chunk may not end inside an image.
    """
    rope_positions: "Tensor | None" = None
    """The prompt's M-RoPE positions, of shape (3, tokens).

    A later token is one past the highest before it.
    """
    rope_axes: tuple[int, ...] = ()
    """For M-RoPE, the axis that each of RoPE's frequencies turns with."""
