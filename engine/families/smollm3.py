"""SmolLM3, some of whose layers have no RoPE."""

from typing import Any

from formwork.engine.families.spec.family import Family
from formwork.engine.families.spec.gguf import (
    GgufFormat,
    Metadata,
    bias_config,
    decoder_config,
    restore_rotary_order,
)
from formwork.engine.families.spec.layers import attention, pre_norm_decoder
from formwork.engine.families.spec.parts import Decoder, Rope


def _describe(body: Any) -> Decoder:
    rope = Rope(body.rotary_emb)
    return pre_norm_decoder(
        body, lambda layer: attention(layer.self_attn, rope if layer.self_attn.use_rope else None)
    )


def _gguf_config(metadata: Metadata) -> dict[str, Any]:
    rotates = metadata.get("attention.rope_pattern")
    config = decoder_config(metadata) | bias_config(metadata)
    return config | {"model_type": "smollm3", "no_rope_layers": rotates and list(map(int, rotates))}


FAMILY = Family(
    "SmolLM3",
    ("smollm3",),
    _describe,
    tensor_parallel={},
    yarn_factor=4,
    gguf={"smollm3": GgufFormat(_gguf_config, restore=restore_rotary_order)},
)
