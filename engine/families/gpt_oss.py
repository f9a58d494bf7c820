"""gpt-oss: attention with sinks, and experts with biases and a clamped activation."""

from typing import Any

import torch
from transformers import PreTrainedConfig

from formwork.engine.families.spec.family import Family, SameAs
from formwork.engine.families.spec.gguf import (
    GgufFormat,
    Metadata,
    Restore,
    decoder_config,
    expert_config,
    sliding_layers,
)
from formwork.engine.families.spec.layers import attention, pre_norm_decoder
from formwork.engine.families.spec.parts import Activation, Attention, Decoder, Moe, Projection, Rope, Router

GGUF_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.router": "ffn_gate_inp",
    "mlp.experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
}


def _describe(body: Any) -> Decoder:
    def mixer(layer: Any) -> Attention:
        return attention(layer.self_attn, Rope(body.rotary_emb), sinks=layer.self_attn.sinks)

    def feed_forward(layer: Any) -> Moe:
        router, experts = layer.mlp.router, layer.mlp.experts
        activation = Activation("clamped_swiglu", experts.alpha, experts.limit)
        return Moe(Router(Projection(router), router.top_k), experts, activation)

    return pre_norm_decoder(body, mixer, feed_forward)


def _gguf_config(metadata: Metadata) -> dict[str, Any]:
    config = decoder_config(metadata) | expert_config(metadata)
    if config["rope_parameters"]["rope_type"] == "yarn":
        # The released model's setting, which its first files had no key for.
        config["rope_parameters"].setdefault("truncate", False)
    return config | {
        "model_type": "gpt_oss",
        "intermediate_size": metadata["expert_feed_forward_length"],
        "sliding_window": metadata["attention.sliding_window"],
        "layer_types": sliding_layers(metadata, period=2),
    }


def _restore(config: PreTrainedConfig, name: str, rows: int) -> Restore:
    """Restores transformers' order of gpt-oss's expert rows, where gates and values alternate."""
    if name.endswith(".gate_up_proj"):
        return Restore(rows=torch.arange(rows).view(2, -1).T.flatten())
    if name.endswith(".gate_up_proj_bias"):
        return Restore(lambda biases: torch.stack(biases.chunk(2), -1).flatten(1))
    return Restore()


FAMILY = Family(
    "gpt-oss",
    ("gpt_oss",),
    _describe,
    implied={"experts_per_token": SameAs("num_experts_per_tok"), "initial_context_length": 4096},
    tensor_parallel={},
    gguf={"gpt-oss": GgufFormat(_gguf_config, GGUF_NAMES, _restore)},
)
