"""Gemma 4 Unified, such as the 12B: Gemma 4's dense layers, with patches of pixels in place of a tower."""

from typing import Any

from torch import Tensor

from formwork.engine.families import gemma4
from formwork.engine.families.spec.family import Family
from formwork.engine.families.spec.gguf import Metadata
from formwork.engine.families.spec.projector import LanguageModel, ProjectorFormat

PROJECTOR_NAMES = {
    r"patch_ln(\d)": r"v.patch_norm.\1",
    r"pos_norm": "v.patch_norm.3",
    r"patch_dense": "v.patch_embd",
    r"pos_embedding": "v.position_embd.weight",
    r"embedding_projection": "mm.input_projection",
}


class WholePatches(gemma4.SoftTokens):
    """Gemma 4 Unified's image layout, with a token for each patch of pixels.

    transformers' own image processor needs torchvision. It joins squares of small patches, which gives what
    Gemma 4's processor gives for patches of the joined size.
    """

    @staticmethod
    def load_processor(name: str, revision: str | None) -> Any:
        from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

        settings, _ = Gemma4ImageProcessorPil.get_image_processor_dict(name, revision=revision)
        small = Gemma4ImageProcessorPil.from_dict(settings)
        joined = {"patch_size": small.patch_size * small.pooling_kernel_size, "pooling_kernel_size": 1}
        return Gemma4ImageProcessorPil.from_dict(settings | joined)


def _patch_size(metadata: Metadata) -> int:
    return round((metadata.shape("v.patch_norm.1.weight")[0] / 3) ** 0.5)


def _projector_config(metadata: Metadata, language: LanguageModel) -> dict[str, Any]:
    width = metadata["vision.embedding_length"]
    vision = {
        "patch_size": _patch_size(metadata),
        "pooling_kernel_size": 1,
        "mm_embed_dim": width,
        "output_proj_dims": width,
        "mm_posemb_size": metadata.shape("v.position_embd.weight")[1],
        "rms_norm_eps": metadata["vision.attention.layer_norm_epsilon"],
    }
    return gemma4.multimodal_config(language) | {"model_type": "gemma4_unified", "vision_config": vision}


def _processor(metadata: Metadata) -> Any:
    from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

    return Gemma4ImageProcessorPil(patch_size=_patch_size(metadata), pooling_kernel_size=1)


def _restore(name: str, weight: Tensor) -> Tensor:
    if name == "v.position_embd.weight":
        return weight.transpose(0, 1)
    reads_pixels = name == "v.patch_embd.weight" or name.startswith("v.patch_norm.1.")
    return gemma4.channels_last(weight) if reads_pixels else weight


FAMILY = Family(
    "Gemma 4 Unified",
    ("gemma4_unified_text",),
    gemma4.describe,
    tensor_parallel={},
    images={"gemma4_unified": WholePatches},
    # Its language model's files have Gemma 4's architecture, and are read as that.
    projectors={
        "gemma4uv": ProjectorFormat(
            ("gemma4",),
            gemma4.IMAGE_TOKEN,
            _projector_config,
            _processor,
            PROJECTOR_NAMES,
            _restore,
            spare_keys=("vision.patch_size",),
        )
    },
)
