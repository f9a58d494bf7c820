"""LFM2: gated short convolutions and attention, dense or with experts."""

from typing import Any

from formwork.engine.families.spec.family import Family, SameAs
from formwork.engine.families.spec.gguf import GgufFormat, Metadata, decoder_config
from formwork.engine.families.spec.layers import attention, split
from formwork.engine.families.spec.parts import (
    Activation,
    Decoder,
    Mlp,
    Moe,
    Norm,
    Part,
    Projection,
    Rope,
    Router,
    ShortConvolution,
    Sublayer,
)

GGUF_NAMES = {
    "embedding_norm": "token_embd_norm",
    "operator_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "self_attn.out_proj": "attn_output",
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "conv.conv": "shortconv.conv",
    "conv.in_proj": "shortconv.in_proj",
    "conv.out_proj": "shortconv.out_proj",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w3": "ffn_up",
    "feed_forward.w2": "ffn_down",
}


def _describe(body: Any) -> Decoder:
    layers = [
        (
            Sublayer(_mixer(layer, body.rotary_emb), Norm.of(layer.operator_norm)),
            Sublayer(_feed_forward(layer.feed_forward), Norm.of(layer.ffn_norm)),
        )
        for layer in body.layers
    ]
    return Decoder(layers, Norm.of(body.embedding_norm))


def _mixer(layer: Any, rotary: Any) -> Part:
    if layer.is_attention_layer:
        module = layer.self_attn
        norms = Norm.of(module.q_layernorm), Norm.of(module.k_layernorm)
        return attention(module, Rope(rotary), output="out_proj", norms=norms)
    module = layer.conv
    key, gate, value = split(module.in_proj, *[module.conv.in_channels] * 3)
    return ShortConvolution(module, key, gate, value, Projection(module.out_proj), module.conv)


def _feed_forward(module: Any) -> Part:
    if not hasattr(module, "experts"):
        return Mlp(Projection(module.w1), Projection(module.w3), Projection(module.w2), Activation("silu"))
    router = Router(
        Projection(module.gate),
        module.gate.top_k,
        module.gate.norm_topk_prob,
        sigmoid=True,
        choice_bias=module.expert_bias if module.use_expert_bias else None,
        scale=module.gate.routed_scaling_factor,
    )
    return Moe(router, module.experts, Activation("silu"))


def _gguf_config(metadata: Metadata) -> dict[str, Any]:
    config = decoder_config(metadata)
    config["norm_eps"] = config.pop("rms_norm_eps")
    kv_heads = metadata.by_layer("attention.head_count_kv")
    return config | {
        "model_type": "lfm2",
        "layer_types": ["full_attention" if heads else "conv" for heads in kv_heads],
        "conv_L_cache": metadata["shortconv.l_cache"],
        "conv_bias": metadata.has("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }


FAMILY = Family(
    "LFM2",
    ("lfm2", "lfm2_moe"),
    _describe,
    mixers={"Lfm2ShortConv": "short convolution", "Lfm2MoeShortConv": "short convolution"},
    implied={
        **dict.fromkeys(("block_dim", "conv_dim", "conv_dim_out"), SameAs("hidden_size")),
        **dict.fromkeys(("block_use_swiglu", "use_pos_enc"), True),
        "block_norm_eps": SameAs("norm_eps"),
        "num_heads": SameAs("num_attention_heads"),
        "theta": 1e6,
    },
    gguf={"lfm2": GgufFormat(_gguf_config, GGUF_NAMES)},
)
