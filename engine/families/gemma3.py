"""Gemma 3: sliding windows, and a norm on both sides of each sublayer. Norms store weight - 1."""

from typing import Any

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

LAYERS_OF_27B = 62
"""Gemma 3 27B alone scales its queries by another number than their size, and no file says so."""


def _describe(body: Any) -> Decoder:
    def mixer(layer: Any) -> Attention:
        module = layer.self_attn
        norms = Norm.of(module.q_norm, 1), Norm.of(module.k_norm, 1)
        return attention(module, Rope(body.rotary_emb, module.layer_type), norms=norms)

    return sandwich_decoder(body, mixer, offset=1)


def _gguf_config(metadata: Metadata) -> dict[str, Any]:
    config = sandwich_config(metadata)
    is_27b = metadata.layers == LAYERS_OF_27B
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return config | {"model_type": "gemma3_text", "query_pre_attn_scalar": scalar}


def _restore(config: PreTrainedConfig, name: str, rows: int) -> Restore:
    return Restore(less_one if name.endswith("norm.weight") else None)


class FixedTokens(ImageLayout):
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


FAMILY = Family(
    "Gemma 3",
    ("gemma3_text",),
    _describe,
    tensor_parallel={},
    gguf={"gemma3": GgufFormat(_gguf_config, SANDWICH_NAMES, _restore)},
    images={"gemma3": FixedTokens},
)
