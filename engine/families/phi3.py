"""Phi-3 and Phi-4, whose projections of one input are joined in one module."""

from typing import Any

from formwork.engine.families.spec.family import Family
from formwork.engine.families.spec.gguf import GgufFormat, Metadata, decoder_config
from formwork.engine.families.spec.layers import joined_mlp, pre_norm_decoder, split
from formwork.engine.families.spec.parts import Attention, Decoder, Mlp, Projection, Rope

GGUF_NAMES = {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}


def _describe(body: Any) -> Decoder:
    def mixer(layer: Any) -> Attention:
        module = layer.self_attn
        keys = module.num_key_value_heads * module.head_dim
        query, key, value = split(module.qkv_proj, module.o_proj.in_features, keys, keys)
        return Attention(module, query, key, value, Projection(module.o_proj), Rope(body.rotary_emb))

    def feed_forward(layer: Any) -> Mlp:
        return joined_mlp(layer.mlp.gate_up_proj, layer.mlp.down_proj, body.config.hidden_act)

    return pre_norm_decoder(body, mixer, feed_forward)


def _gguf_config(metadata: Metadata) -> dict[str, Any]:
    context = metadata.get("rope.scaling.original_context_length", metadata["context_length"])
    return decoder_config(metadata) | {
        "model_type": "phi3",
        "original_max_position_embeddings": context,
        "sliding_window": metadata.get("attention.sliding_window") or None,
    }


FAMILY = Family(
    "Phi-3",
    ("phi3",),
    _describe,
    tensor_parallel={},
    gguf={"phi3": GgufFormat(_gguf_config, GGUF_NAMES, spare=("rope_factors_long", "rope_factors_short"))},
)
