"""A GGUF model's metadata, and the parts of a config that all families state alike."""

import math
from typing import Any

import torch
from torch import Tensor

from formwork.engine.weights.files import Unreadable
from formwork.engine.weights.gguf.header import GgufTensor
from formwork.engine.weights.quantized import dequantize

LLAMA3_CONTEXT = 8192
ROUNDING = 1e-4
YARN_KEYS = {
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
    "attention_factor": "yarn_attn_factor",
}


class Metadata:
    """A key may leave out the architecture's prefix."""

    def __init__(self, values: dict[str, Any], tensors: dict[str, GgufTensor]) -> None:
        self.architecture = values.get("general.architecture")
        self._values = {key.removeprefix(f"{self.architecture}."): value for key, value in values.items()}
        self.tensors = tensors

    def __getitem__(self, key: str) -> Any:
        if key not in self._values:
            raise Unreadable(f"its metadata lacks {key}")
        return self._values[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self._values.get(key, default)

    def renamed(self, keys: dict[str, str], prefix: str = "") -> dict[str, Any]:
        """The values that the file has, each under the name that maps to its key."""
        return {name: self[prefix + key] for name, key in keys.items() if prefix + key in self._values}

    @property
    def layers(self) -> int:
        """Without the layers for multi-token prediction, which come last."""
        return self["block_count"] - self.get("nextn_predict_layers", 0)

    def by_layer(self, key: str, default: Any = None) -> list:
        value = self[key] if default is None else self.get(key, default)
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def has(self, tensor: str) -> bool:
        """Whether the model, or any of its layers, has the tensor."""
        return any(name == tensor or name.endswith(f".{tensor}") for name in self.tensors)

    def vector(self, name: str) -> Tensor:
        return dequantize(self.tensors[name]()).flatten()


def decoder_config(metadata: Metadata) -> dict[str, Any]:
    if "token_embd.weight" not in metadata.tensors:
        raise Unreadable("it lacks the tensor token_embd.weight")
    heads, width = max(metadata.by_layer("attention.head_count")), metadata["embedding_length"]
    head_dim = metadata.get("attention.key_length", width // heads)
    return {
        "vocab_size": metadata.tensors["token_embd.weight"].data.shape[0],
        "hidden_size": width,
        "intermediate_size": metadata.by_layer("feed_forward_length", 0)[0],
        "num_hidden_layers": metadata.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": max(metadata.by_layer("attention.head_count_kv", heads)),
        "head_dim": head_dim,
        "max_position_embeddings": metadata["context_length"],
        "rms_norm_eps": metadata["attention.layer_norm_rms_epsilon"],
        "tie_word_embeddings": "output.weight" not in metadata.tensors,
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
    """The pattern is a flag for each layer, or a period whose last layer sees everything."""
    pattern = metadata.get("attention.sliding_window_pattern", period)
    if not isinstance(pattern, list):
        pattern = [(layer + 1) % pattern for layer in range(metadata.layers)]
    window = metadata.get("attention.sliding_window")
    return ["sliding_attention" if window and slides else "full_attention" for slides in pattern]


def llama3_rope(metadata: Metadata, rope: dict[str, Any]) -> dict[str, Any]:
    """Llama 3's settings, recovered from the divisor that the file stores for each frequency.

    The share of a frequency that is left unscaled is linear in that frequency, clamped to 0 and 1.
    Only the ratios of the original context to the two other settings matter, so one is chosen.
    """
    divisors = metadata.vector("rope_freqs.weight").double()
    if (factor := float(divisors.max())) == 1:
        return rope
    context = min(LLAMA3_CONTEXT, metadata["context_length"] // 2)
    turns = context / (2 * math.pi) / rope["rope_theta"] ** (torch.arange(len(divisors)) / len(divisors))
    shares = (factor / divisors - 1) / (factor - 1)
    if len(ramp := ((shares > ROUNDING) & (shares < 1 - ROUNDING)).nonzero().flatten()) >= 2:
        first, last = ramp[0], ramp[-1]
        span = float((turns[first] - turns[last]) / (shares[first] - shares[last]))
        low = float(turns[last] - shares[last] * span)
        if torch.allclose(((turns.double() - low) / span).clamp(0, 1), shares, atol=ROUNDING):
            return rope | {
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": round(low, 5),
                "high_freq_factor": round(low + span, 5),
                "original_max_position_embeddings": context,
            }
    raise Unreadable("its tensor rope_freqs.weight is not Llama 3's scaling of RoPE")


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
        raise Unreadable(f"its RoPE scaling, {kind}, is not supported")
    return rope | {"rope_type": "linear", "factor": factor} if kind == "linear" and factor != 1 else rope
