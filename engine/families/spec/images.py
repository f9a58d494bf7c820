"""How a multimodal model lays an image out in its prompt.

transformers' processors hold the same rules, but most can't be built without torchvision, for video.
"""

from abc import ABC, abstractmethod
from typing import Any, Literal

from torch import Tensor
from transformers import AutoImageProcessor, BatchFeature, PreTrainedTokenizerBase


class ImageLayout(ABC):
    bidirectional: Literal["all", "sliding"] | None = None
    """See `PromptImages.bidirectional`."""
    processor_settings: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, config: Any, processor: Any, tokenizer: PreTrainedTokenizerBase) -> None:
        """`config` is the multimodal model's, and `processor` its image processor."""
        self.config, self.processor, self.tokenizer = config, processor, tokenizer
        self.image_token: int = config.image_token_id
        """What an image's embeddings take the place of."""
        self.placeholder: int = self.image_token
        """What the chat template writes, once for each image."""

    @staticmethod
    def load_processor(name: str, revision: str | None) -> Any:
        """The image processor of a checkpoint in transformers' layout."""
        return AutoImageProcessor.from_pretrained(
            name, backend="pil", revision=revision, trust_remote_code=False
        )

    @property
    def whole_tokens(self) -> int:
        """The most tokens that one pass must hold together."""
        return 1

    @abstractmethod
    def tokens(self, inputs: BatchFeature) -> list[int]:
        """What replaces the placeholder, given the image processor's result."""

    @abstractmethod
    def count_tokens(self, width: int, height: int) -> int:
        """The length of `tokens` for an image of this size, without any pixels. May raise `ValueError`."""

    def parts(self, inputs: BatchFeature) -> list[BatchFeature]:
        """What the tower takes one at a time, which keeps its activations small."""
        return [inputs]

    @property
    def rope_axes(self) -> tuple[int, ...]:
        return ()

    def rope_positions(self, inputs: BatchFeature) -> Tensor | None:
        """For M-RoPE, shape (3, image tokens), counted from the image's start."""
        return None
