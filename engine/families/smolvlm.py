"""SmolVLM: a vision tower in front of a language model of another family."""

from typing import Any

from transformers import BatchFeature

from formwork.engine.families.spec.family import Family
from formwork.engine.families.spec.gguf import Metadata
from formwork.engine.families.spec.images import ImageLayout
from formwork.engine.families.spec.projector import (
    SIGLIP_NAMES,
    LanguageModel,
    ProjectorFormat,
    pixel_statistics,
    siglip_config,
)

TILE_EDGE = "<fake_token_around_image>"
TILES_A_SIDE = 4
"""The most image tiles along a side in SmolVLM's released models, for files that don't state a size."""
PROJECTOR_NAMES = SIGLIP_NAMES | {r"modality_projection\.proj": "mm.model.fc"}


class Tiles(ImageLayout):
    """SmolVLM's image layout: labelled tiles row by row, and then the whole image at the size of one tile."""

    processor_settings = {"return_row_col_info": True}  # noqa: RUF012

    def tokens(self, inputs: BatchFeature) -> list[int]:
        return self._tokens(int(inputs["rows"][0][0]), int(inputs["cols"][0][0]))

    def count_tokens(self, width: int, height: int) -> int:
        _, rows, columns = self.processor.get_number_of_image_patches(height, width, {})
        return len(self._tokens(rows, columns))

    def _tokens(self, rows: int, columns: int) -> list[int]:
        edge, vision = TILE_EDGE, self.config.vision_config
        tile = "<image>" * (vision.image_size // vision.patch_size // self.config.scale_factor) ** 2
        lines = [
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        text = "".join([*lines, "\n" if lines else "", edge, "<global-img>", tile, edge])
        return self.tokenizer.encode(text, add_special_tokens=False)

    def parts(self, inputs: BatchFeature) -> list[BatchFeature]:
        names, tiles = {"pixel_values", "pixel_attention_mask"} & set(inputs), inputs["pixel_values"].shape[1]
        return [BatchFeature({name: inputs[name][:, [tile]] for name in names}) for tile in range(tiles)]


def _projector_config(metadata: Metadata, language: LanguageModel) -> dict[str, Any]:
    return {
        "model_type": "idefics3",
        "vision_config": siglip_config(metadata),
        "text_config": {
            "model_type": "llama",
            "hidden_size": language.config.hidden_size,
            "num_attention_heads": 1,
        },
        "scale_factor": metadata["vision.projector.scale_factor"],
        "image_token_id": language.token_ids["<image>"],
    }


def _processor(metadata: Metadata) -> Any:
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    tile = metadata["vision.image_size"]
    size = {"longest_edge": metadata.get("vision.preproc_image_size", TILES_A_SIDE * tile)}
    return Idefics3ImageProcessorPil(
        size=size, max_image_size={"longest_edge": tile}, **pixel_statistics(metadata)
    )


FAMILY = Family(
    "SmolVLM",
    (),
    images={"idefics3": Tiles, "smolvlm": Tiles},
    projectors={
        "idefics3": ProjectorFormat(("llama",), TILE_EDGE, _projector_config, _processor, PROJECTOR_NAMES)
    },
)
