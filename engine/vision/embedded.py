"""A prompt's images, encoded. Plain data."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class ImageSpan:
    """A run of the prompt's tokens whose embeddings come from an image."""

    start: int
    embeddings: "Tensor"
    """Shape (tokens, width), as the first layer reads them."""
    digest: bytes
    """Of the image. It joins the hash of every block that the span touches."""

    @property
    def end(self) -> int:
        return self.start + len(self.embeddings)


@dataclass(frozen=True, eq=False)
class PromptImages:
    spans: tuple[ImageSpan, ...]
    bidirectional: bool = False
    """A span's tokens all see each other, so the scheduler never splits one between passes."""
    rope_positions: "Tensor | None" = None
    """For M-RoPE, shape (3, prompt tokens). A later token is one past the highest before it, on all axes."""
