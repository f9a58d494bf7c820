"""The description of how a model family is stored in GGUF files, and helpers that families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import PreTrainedConfig

NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
}
"""GGUF's name for each of transformers' modules or bare parameters, without the layer's prefix."""
SANDWICH_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
"""The GGUF tensor names that differ for a model with a norm on both sides of each sublayer."""
YARN_KEYS = {
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
    "attention_factor": "yarn_attn_factor",
}


class Metadata(Protocol):
    """A GGUF file's metadata and table of tensors. Keys may be given without the architecture's prefix."""

    def __getitem__(self, key: str) -> Any: ...

    def get(self, key: str, default: Any = None) -> Any: ...

    def renamed(self, keys: dict[str, str], prefix: str = "") -> dict[str, Any]:
        """Returns the values of those GGUF keys that the file has, under their config names."""

    @property
    def layers(self) -> int:
        """The number of layers, without those for multi-token prediction."""

    def by_layer(self, key: str, default: Any = None) -> list:
        """Returns a GGUF key's value for each layer, whether the file has one for all or a list."""

    def has(self, tensor: str) -> bool:
        """Whether the GGUF file has a tensor of this name, at the top level or in any layer."""

    def shape(self, tensor: str) -> tuple[int, ...]: ...

    def vector(self, tensor: str) -> Tensor: ...


class Restore(NamedTuple):
    """The steps that undo what llama.cpp's converter did to a parameter, or to one expert's part of it."""

    values: Callable[[Tensor], Tensor] | None = None
    """A function that undoes the GGUF converter's change to a dequantized tensor's values."""
    rows: Tensor | None = None
    """For each row of a weight in transformers' order, the index of that row in the GGUF file.

    A quantized matrix stays quantized.
    """
    columns: Tensor | None = None


@dataclass(frozen=True)
class GgufFormat:
    """The rules for reading GGUF files of one `general.architecture` as a transformers model."""

    config: Callable[[Metadata], dict[str, Any]]
    """A function from a GGUF file's metadata to the keywords of transformers' config.

    May raise `ValueError`.
    """
    names: Mapping[str, str] = field(default_factory=dict)
    """The family's GGUF tensor names, where they add to or differ from `NAMES`."""
    restore: Callable[[PreTrainedConfig, str, int], Restore] = lambda config, name, rows: Restore()
    """A function that says how to undo the GGUF converter's changes to a parameter.

    It takes the config, the parameter's name and its number of rows.
    """
    spare: tuple[str, ...] = ()
    """The tensors that a GGUF file may have although the model has no parameter for them."""
    spare_keys: tuple[str, ...] = ()
    """Prefixes of GGUF keys that may go unread without harm. A file with any other unread key is refused."""


def restore_rotary_order(config: PreTrainedConfig, name: str, rows: int) -> Restore:
    """Undoes llama.cpp's reordering of query and key rows. It rotates neighbours, and transformers halves."""
    if ".q_proj." not in name and ".k_proj." not in name:
        return Restore()
    return Restore(rows=torch.arange(rows).view(-1, config.head_dim // 2, 2).mT.flatten())


def less_one(gains: Tensor) -> Tensor:
    """Subtracts the 1 that llama.cpp's converter adds to norm weights, in models that store weight - 1."""
    return gains - 1


def log_of_negative(rates: Tensor) -> Tensor:
    """Recovers `A_log` from the `-exp(A_log)` that llama.cpp's converter stores."""
    return rates.neg().log()


def decoder_config(metadata: Metadata) -> dict[str, Any]:
    """Reads transformers' config from the GGUF keys that all model families have in common."""
    heads, width = max(metadata.by_layer("attention.head_count")), metadata["embedding_length"]
    head_dim = metadata.get("attention.key_length", width // heads)
    return {
        "vocab_size": metadata.shape("token_embd.weight")[0],
        "hidden_size": width,
        "intermediate_size": metadata.by_layer("feed_forward_length", 0)[0],
        "num_hidden_layers": metadata.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": max(metadata.by_layer("attention.head_count_kv", heads)),
        "head_dim": head_dim,
        "max_position_embeddings": metadata["context_length"],
        "rms_norm_eps": metadata["attention.layer_norm_rms_epsilon"],
        "tie_word_embeddings": not metadata.has("output.weight"),
        "rope_parameters": _rope(metadata, head_dim),
        "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": metadata.get("tokenizer.ggml.eos_token_id"),
        "pad_token_id": None,
    }


def expert_config(metadata: Metadata) -> dict[str, Any]:
    return {
        "num_local_experts": metadata["expert_count"],
        "num_experts_per_tok": metadata["expert_used_count"],
    }


def bias_config(metadata: Metadata) -> dict[str, Any]:
    return {"attention_bias": metadata.has("attn_output.bias"), "mlp_bias": metadata.has("ffn_down.bias")}


def sliding_layers(metadata: Metadata, period: int) -> list[str]:
    """Returns each layer's type of attention, sliding or full, from a GGUF file.

    A file has a flag for each layer, or a period that ends with full attention.
    """
    pattern = metadata.get("attention.sliding_window_pattern", period)
    if not isinstance(pattern, list):
        pattern = [(layer + 1) % pattern for layer in range(metadata.layers)]
    window = metadata.get("attention.sliding_window")
    return ["sliding_attention" if window and slides else "full_attention" for slides in pattern]


def _rope(metadata: Metadata, head_dim: int) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": metadata.get("rope.freq_base", 10000.0)}
    if (rotated := metadata.get("rope.dimension_count", head_dim)) < head_dim:
        rope["partial_rotary_factor"] = rotated / head_dim
    kind = metadata.get("rope.scaling.type", "linear")
    factor = metadata.get("rope.scaling.factor") or metadata.get("rope.scale_linear") or 1.0
    context = metadata.get("rope.scaling.original_context_length", metadata["context_length"])
    if metadata.has("rope_factors_long.weight"):
        return rope | {
            "rope_type": "longrope",
            "long_factor": metadata.vector("rope_factors_long.weight").tolist(),
            "short_factor": metadata.vector("rope_factors_short.weight").tolist(),
            "factor": metadata["context_length"] / context,
            "original_max_position_embeddings": context,
            **metadata.renamed({"attention_factor": "rope.scaling.attn_factor"}),
        }
    if kind == "yarn":
        rope |= metadata.renamed(YARN_KEYS, "rope.scaling.")
        return rope | {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": context}
    if kind not in ("linear", "none"):
        raise ValueError(f"its RoPE scaling, {kind}, is not supported")
    return rope | {"rope_type": "linear", "factor": factor} if kind == "linear" and factor != 1 else rope


def sandwich_config(metadata: Metadata) -> dict[str, Any]:
    """Reads from GGUF the config of a Gemma-like model, whose sliding-window layers have their own RoPE."""
    config = decoder_config(metadata)
    local_rope = {"rope_type": "default", "rope_theta": metadata.get("rope.freq_base_swa", 10000.0)}
    return config | {
        "layer_types": sliding_layers(metadata, period=6),
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local_rope},
        "final_logit_softcapping": metadata.get("final_logit_softcapping") or None,
        **metadata.renamed({"sliding_window": "attention.sliding_window"}),
    }
