"""LFM2."""

from typing import Any

from formwork.engine.weights.gguf.family import Family
from formwork.engine.weights.gguf.metadata import Metadata, decoder_config

NAMES = {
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


def _lfm2(metadata: Metadata) -> dict[str, Any]:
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


FAMILIES = {"lfm2": Family(_lfm2, NAMES)}
