"""Gemma 3 and Gemma 4."""

from typing import Any

from transformers import PreTrainedConfig

from formwork.engine.weights.gguf.family import Family
from formwork.engine.weights.gguf.metadata import Metadata, decoder_config, sliding_layers
from formwork.engine.weights.quantized import Matrix, dequantize

LAYERS_OF_27B = 62
"""Gemma 3 27B alone scales its queries by another number than their size, and no file says so."""
NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "layer_scalar": "layer_output_scale.weight",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}


def _gemma(metadata: Metadata) -> dict[str, Any]:
    config = decoder_config(metadata)
    local_rope = {"rope_type": "default", "rope_theta": metadata.get("rope.freq_base_swa", 10000.0)}
    return config | {
        "layer_types": sliding_layers(metadata, period=6),
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local_rope},
        "final_logit_softcapping": metadata.get("final_logit_softcapping") or None,
        **metadata.renamed({"sliding_window": "attention.sliding_window"}),
    }


def _gemma3(metadata: Metadata) -> dict[str, Any]:
    config = _gemma(metadata)
    is_27b = metadata.layers == LAYERS_OF_27B
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return config | {"model_type": "gemma3_text", "query_pre_attn_scalar": scalar}


def _gemma4(metadata: Metadata) -> dict[str, Any]:
    config = _gemma(metadata)
    kinds = config["layer_types"]
    kv_heads = dict(zip(kinds, metadata.by_layer("attention.head_count_kv"), strict=True))
    # The file stills the frequencies that don't rotate with a huge divisor.
    rotated = float((metadata.vector("rope_freqs.weight") == 1).double().mean())
    config["rope_parameters"]["full_attention"] |= {
        "rope_type": "proportional",
        "partial_rotary_factor": rotated,
    }
    first_full = f"blk.{kinds.index('full_attention')}"
    return config | {
        "model_type": "gemma4_text",
        "head_dim": metadata["attention.key_length_swa"],
        "global_head_dim": metadata["attention.key_length"],
        "num_key_value_heads": kv_heads.get("sliding_attention", kv_heads["full_attention"]),
        "num_global_key_value_heads": kv_heads["full_attention"],
        "attention_k_eq_v": metadata.has(f"{first_full}.attn_k.weight")
        and not metadata.has(f"{first_full}.attn_v.weight"),
        "num_kv_shared_layers": metadata.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": len(set(metadata.by_layer("feed_forward_length"))) > 1,
        "hidden_size_per_layer_input": metadata.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": bool(metadata.get("expert_count")),
        "num_experts": metadata.get("expert_count"),
        "top_k_experts": metadata.get("expert_used_count"),
        "moe_intermediate_size": metadata.get("expert_feed_forward_length"),
    }


def _restore_gemma3(config: PreTrainedConfig, name: str, weight: Matrix) -> Matrix:
    return dequantize(weight) - 1 if name.endswith("norm.weight") else weight


FAMILIES = {
    "gemma3": Family(_gemma3, NAMES, _restore_gemma3),
    # The layers that share another's keys and values may still carry projections of their own.
    "gemma4": Family(_gemma4, NAMES, spare=("rope_freqs", "attn_k", "attn_v", "attn_k_norm")),
}
