"""How each family of multimodal model lays an image out in its prompt.

transformers' processors hold the same rules, but most can't be built without torchvision, for video.
"""

from abc import ABC, abstractmethod
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import BatchFeature, PreTrainedTokenizerBase


class VisionFamily(ABC):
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

    @property
    def whole_tokens(self) -> int:
        """The most tokens that one pass must hold together."""
        return 1

    @abstractmethod
    def tokens(self, inputs: BatchFeature) -> list[int]:
        """What replaces the placeholder, given the image processor's result."""

    def parts(self, inputs: BatchFeature) -> list[BatchFeature]:
        """What the tower takes one at a time, which keeps its activations small."""
        return [inputs]

    @property
    def rope_axes(self) -> tuple[int, ...]:
        return ()

    def rope_positions(self, inputs: BatchFeature) -> Tensor | None:
        """For M-RoPE, shape (3, image tokens), counted from the image's start."""
        return None


class SmolVlm(VisionFamily):
    """Tiles row by row, each under its label, and then the whole image at the size of one tile."""

    processor_settings = {"return_row_col_info": True}  # noqa: RUF012

    def tokens(self, inputs: BatchFeature) -> list[int]:
        vision = self.config.vision_config
        tile = "<image>" * (vision.image_size // vision.patch_size // self.config.scale_factor) ** 2
        edge, rows, columns = (
            "<fake_token_around_image>",
            int(inputs["rows"][0][0]),
            int(inputs["cols"][0][0]),
        )
        lines = [
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        text = "".join([*lines, "\n" if lines else "", edge, "<global-img>", tile, edge])
        return self.tokenizer.encode(text, add_special_tokens=False)

    def parts(self, inputs: BatchFeature) -> list[BatchFeature]:
        names, tiles = {"pixel_values", "pixel_attention_mask"} & set(inputs), inputs["pixel_values"].shape[1]
        return [BatchFeature({name: inputs[name][:, [tile]] for name in names}) for tile in range(tiles)]


class Qwen3Vl(VisionFamily):
    """A token for each square of merged patches, at its row and column."""

    def tokens(self, inputs: BatchFeature) -> list[int]:
        return [self.image_token] * self.rope_positions(inputs).shape[1]

    @property
    def rope_axes(self) -> tuple[int, ...]:
        """Time, height and width take turns, until the last two have had their sections."""
        sections = self.config.text_config.rope_parameters["mrope_section"]
        return tuple(index % 3 if index < 3 * sections[index % 3] else 0 for index in range(sum(sections)))

    def rope_positions(self, inputs: BatchFeature) -> Tensor:
        _, rows, columns = (inputs["image_grid_thw"][0] // self.processor.merge_size).tolist()
        return torch.cartesian_prod(torch.arange(1), torch.arange(rows), torch.arange(columns)).T


class Gemma3(VisionFamily):
    """A fixed number of tokens between markers, set off by blank lines."""

    bidirectional = "all"
    processor_settings = {"do_pan_and_scan": False}  # noqa: RUF012

    def __init__(self, config: Any, processor: Any, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(config, processor, tokenizer)
        self.placeholder = config.boi_token_id

    @property
    def whole_tokens(self) -> int:
        return self.config.mm_tokens_per_image

    def tokens(self, inputs: BatchFeature) -> list[int]:
        config, blank = self.config, self.tokenizer.encode("\n\n", add_special_tokens=False)
        return [
            *blank,
            config.boi_token_id,
            *[self.image_token] * self.whole_tokens,
            config.eoi_token_id,
            *blank,
        ]


class Gemma4(VisionFamily):
    """As many tokens between markers as the image's shape allows. The larger models look ahead in them."""

    def __init__(self, config: Any, processor: Any, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(config, processor, tokenizer)
        if config.text_config.use_bidirectional_attention == "vision":
            self.bidirectional = "sliding"

    @property
    def whole_tokens(self) -> int:
        return self.processor.max_soft_tokens if self.bidirectional else 1

    def tokens(self, inputs: BatchFeature) -> list[int]:
        count = int(inputs["num_soft_tokens_per_image"][0])
        return [self.config.boi_token_id, *[self.image_token] * count, self.config.eoi_token_id]


FAMILIES: dict[str, type[VisionFamily]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "idefics3": SmolVlm,
    "qwen3_5": Qwen3Vl,
    "qwen3_5_moe": Qwen3Vl,
    "qwen3_vl": Qwen3Vl,
    "qwen3_vl_moe": Qwen3Vl,
    "smolvlm": SmolVlm,
}
"""By the multimodal model's type."""
