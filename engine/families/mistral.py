"""Mistral, Mixtral with its experts, and Ministral 3, whose queries grow with their position."""

from typing import Any

from formwork.engine.families.spec.family import Family
from formwork.engine.families.spec.gguf import GgufFormat, Metadata, decoder_config, restore_rotary_order
from formwork.engine.families.spec.layers import attention, pre_norm_decoder
from formwork.engine.families.spec.parts import Decoder, Rope


def _describe(body: Any) -> Decoder:
    settings, growth = body.config.rope_parameters, None
    if body.config.model_type == "ministral3":
        growth = settings["llama_4_scaling_beta"], settings["original_max_position_embeddings"]
    rope = Rope(body.rotary_emb)
    return pre_norm_decoder(body, lambda layer: attention(layer.self_attn, rope, scale_growth=growth))


def _gguf_config(metadata: Metadata) -> dict[str, Any]:
    config = decoder_config(metadata)
    config["sliding_window"] = None
    if (temperature := metadata.get("attention.temperature_scale")) is None:
        return config | {"model_type": "mistral"}
    config["rope_parameters"] |= {
        "llama_4_scaling_beta": temperature,
        "mscale": 1.0,
        "mscale_all_dim": metadata.get("rope.scaling.yarn_log_multiplier", 0.0),
    }
    return config | {"model_type": "ministral3"}


FAMILY = Family(
    "Mistral",
    ("mistral", "mixtral", "ministral3"),
    _describe,
    tensor_parallel={},
    gguf={"mistral3": GgufFormat(_gguf_config, restore=restore_rotary_order)},
)
