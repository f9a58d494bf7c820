"""Phi-3, and Phi-4, which has its architecture."""

from typing import Any

from formwork.engine.weights.gguf.family import Family
from formwork.engine.weights.gguf.metadata import Metadata, decoder_config

NAMES = {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}


def _phi3(metadata: Metadata) -> dict[str, Any]:
    context = metadata.get("rope.scaling.original_context_length", metadata["context_length"])
    return decoder_config(metadata) | {
        "model_type": "phi3",
        "original_max_position_embeddings": context,
        "sliding_window": metadata.get("attention.sliding_window") or None,
    }


FAMILIES = {"phi3": Family(_phi3, NAMES, spare=("rope_factors_long", "rope_factors_short"))}
