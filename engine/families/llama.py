"""Llama, and the models that share its architecture, such as SmolLM2."""

import math
from typing import Any

import torch

from formwork.engine.families.spec.family import Family
from formwork.engine.families.spec.gguf import (
    GgufFormat,
    Metadata,
    bias_config,
    decoder_config,
    expert_config,
    restore_rotary_order,
)
from formwork.engine.families.spec.layers import pre_norm_decoder

ORIGINAL_CONTEXT = 8192
ROUNDING = 1e-4


def gguf_config(metadata: Metadata) -> dict[str, Any]:
    config = decoder_config(metadata)
    if metadata.has("rope_freqs.weight"):
        config["rope_parameters"] = _scaled_rope(metadata, config["rope_parameters"])
    if metadata.get("expert_count"):
        return config | expert_config(metadata) | {"model_type": "mixtral"}
    return config | bias_config(metadata) | {"model_type": "llama"}


def _scaled_rope(metadata: Metadata, rope: dict[str, Any]) -> dict[str, Any]:
    """Recovers Llama 3's RoPE scaling settings from the frequency divisors that a GGUF file stores.

    The share of a frequency that is left unscaled is linear in that frequency, clamped to 0 and 1.
    Only the ratios of the original context to the two other settings matter, so one is chosen.
    """
    divisors = metadata.vector("rope_freqs.weight").double()
    if (factor := float(divisors.max())) == 1:
        return rope
    context = min(ORIGINAL_CONTEXT, metadata["context_length"] // 2)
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
    raise ValueError("its tensor rope_freqs.weight is not Llama 3's scaling of RoPE")


FAMILY = Family(
    "Llama",
    ("llama",),
    pre_norm_decoder,
    tensor_parallel={},
    gguf={"llama": GgufFormat(gguf_config, restore=restore_rotary_order, spare=("rope_freqs",))},
)
