"""Gemma 3: sliding windows, and a norm on both sides of each sublayer. Norms store weight - 1."""

from typing import Any

from torch import Tensor
from transformers import BatchFeature, PreTrainedConfig, PreTrainedTokenizerBase

from formwork.engine.families.spec.family import Family
from formwork.engine.families.spec.gguf import (
    SANDWICH_NAMES,
    GgufFormat,
    Metadata,
    Restore,
    less_one,
    sandwich_config,
)
from formwork.engine.families.spec.images import ImageLayout
from formwork.engine.families.spec.layers import attention, sandwich_decoder
from formwork.engine.families.spec.parts import Attention, Decoder, Norm, Rope
from formwork.engine.families.spec.projector import (
    SIGLIP_NAMES,
    LanguageModel,
    ProjectorFormat,
    pixel_statistics,
    siglip_config,
)

LAYERS_OF_27B = 62
"""The number of layers that marks Gemma 3 27B, whose query scale differs though no GGUF file says so."""
SCALED_CONTEXT, ROPE_FACTOR = 131_072, 8.0
"""The context length of the Gemma 3 models that scale RoPE, and their factor. Ollama's files may omit it."""
IMAGE_START = "<start_of_image>"
PROJECTOR_NAMES = SIGLIP_NAMES | {
    "mm_input_projection_weight": "mm.input_projection.weight",
    "mm_soft_emb_norm": "mm.soft_emb_norm",
}


def _describe(body: Any) -> Decoder:
    def mixer(layer: Any) -> Attention:
        module = layer.self_attn
        norms = Norm.of(module.q_norm, 1), Norm.of(module.k_norm, 1)
        return attention(module, Rope(body.rotary_emb, module.layer_type), norms=norms)

    return sandwich_decoder(body, mixer, offset=1)


def _gguf_config(metadata: Metadata) -> dict[str, Any]:
    config = sandwich_config(metadata)
    # Ollama has names of its own for the two bases of RoPE.
    if theta := metadata.get("rope.global.freq_base"):
        full, sliding = (config["rope_parameters"][f"{kind}_attention"] for kind in ("full", "sliding"))
        full["rope_theta"] = theta
        sliding["rope_theta"] = metadata.get("rope.local.freq_base", sliding["rope_theta"])
        if config["max_position_embeddings"] >= SCALED_CONTEXT and "factor" not in full:
            full |= {"rope_type": "linear", "factor": ROPE_FACTOR}
    is_27b = metadata.layers == LAYERS_OF_27B
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return config | {"model_type": "gemma3_text", "query_pre_attn_scalar": scalar}


def _restore(config: PreTrainedConfig, name: str, rows: int) -> Restore:
    return Restore(less_one if name.endswith("norm.weight") else None)


class FixedTokens(ImageLayout):
    """Gemma 3's image layout: a fixed number of tokens between markers, set off by blank lines."""

    bidirectional = "all"
    processor_settings = {"do_pan_and_scan": False}  # noqa: RUF012

    def __init__(self, config: Any, processor: Any, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(config, processor, tokenizer)
        self.placeholder = config.boi_token_id

    @property
    def whole_tokens(self) -> int:
        return self.config.mm_tokens_per_image

    def count_tokens(self, width: int, height: int) -> int:
        return len(self.tokens(BatchFeature()))

    def tokens(self, inputs: BatchFeature) -> list[int]:
        config, blank = self.config, self.tokenizer.encode("\n\n", add_special_tokens=False)
        return [
            *blank,
            config.boi_token_id,
            *[self.image_token] * self.whole_tokens,
            config.eoi_token_id,
            *blank,
        ]


def _projector_config(metadata: Metadata, language: LanguageModel) -> dict[str, Any]:
    vision, ids = siglip_config(metadata), language.token_ids
    side = vision["image_size"] // vision["patch_size"] // metadata.get("vision.projector.scale_factor", 4)
    return {
        "model_type": "gemma3",
        "vision_config": vision | {"vision_use_head": False},
        "text_config": {"hidden_size": language.config.hidden_size, "num_hidden_layers": 1},
        "mm_tokens_per_image": side**2,
        "boi_token_index": ids[IMAGE_START],
        "eoi_token_index": ids["<end_of_image>"],
        # Its embedding is never read, and many files' tables end before <image_soft_token>.
        "image_token_index": ids["<pad>"],
    }


def _processor(metadata: Metadata) -> Any:
    from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

    size = dict.fromkeys(("height", "width"), metadata["vision.image_size"])
    return Gemma3ImageProcessorPil(size=size, **pixel_statistics(metadata))


def _restore_projector(name: str, weight: Tensor) -> Tensor:
    return less_one(weight) if name == "mm.soft_emb_norm.weight" else weight


FAMILY = Family(
    "Gemma 3",
    ("gemma3_text",),
    _describe,
    tensor_parallel={},
    gguf={"gemma3": GgufFormat(_gguf_config, SANDWICH_NAMES, _restore)},
    images={"gemma3": FixedTokens},
    projectors={
        "gemma3": ProjectorFormat(
            ("gemma3",), IMAGE_START, _projector_config, _processor, PROJECTOR_NAMES, _restore_projector
        )
    },
)
