"""How a multimodal model lays an image out in its prompt.

transformers' processors hold the same rules, but most can't be built without torchvision, for video.
"""

from abc import ABC, abstractmethod
from typing import Any, Literal

from torch import Tensor
from transformers import BatchFeature, PreTrainedTokenizerBase


class ImageLayout(ABC):
    bidirectional: Literal["all", "sliding"] | None = None
    """The layers in which an image's tokens attend to each other both ways, if there are any."""
    processor_settings: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, config: Any, processor: Any, tokenizer: PreTrainedTokenizerBase) -> None:
        """Creates an image layout from a multimodal config, its image processor and its tokenizer."""
        self.config, self.processor, self.tokenizer = config, processor, tokenizer
        self.image_token: int = config.image_token_id
        """The token whose embedding is replaced by those of an image."""
        self.placeholder: int = self.image_token
        """The token that the chat template writes once for each image."""

    @staticmethod
    def load_processor(name: str, revision: str | None) -> Any:
        """Loads a multimodal checkpoint's image processor through transformers."""
        from transformers import AutoImageProcessor

        return AutoImageProcessor.from_pretrained(
            name, backend="pil", revision=revision, trust_remote_code=False
        )

    @property
    def whole_tokens(self) -> int:
        """Returns the most tokens of an image that must be computed in the same forward pass."""
        return 1

    @abstractmethod
    def tokens(self, inputs: BatchFeature) -> list[int]:
        """Returns the tokens that replace an image's placeholder, given the image processor's result."""

    @abstractmethod
    def count_tokens(self, width: int, height: int) -> int:
        """Returns how many tokens an image of this size becomes, without needing its pixels.

        May raise `ValueError`.
        """

    def parts(self, inputs: BatchFeature) -> list[BatchFeature]:
        """Splits a processed image into parts that the vision tower encodes one at a time, to save memory."""
        return [inputs]

    @property
    def rope_axes(self) -> tuple[int, ...]:
        return ()

    def rope_positions(self, inputs: BatchFeature) -> Tensor | None:
        """Returns an image's M-RoPE positions, of shape (3, image tokens), or None if the model has none."""
        return None
