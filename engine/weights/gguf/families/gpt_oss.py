"""gpt-oss."""

from typing import Any

import torch
from transformers import PreTrainedConfig

from formwork.engine.weights.gguf.family import Family
from formwork.engine.weights.gguf.metadata import Metadata, decoder_config, expert_config, sliding_layers
from formwork.engine.weights.quantized import Matrix, dequantize

NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.router": "ffn_gate_inp",
    "mlp.experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
}


def _gpt_oss(metadata: Metadata) -> dict[str, Any]:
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


def _restore(config: PreTrainedConfig, name: str, weight: Matrix) -> Matrix:
    """In transformers, the gate's outputs alternate with those that they gate."""
    if name.endswith(".gate_up_proj"):
        return weight[torch.arange(weight.shape[0]).view(2, -1).T.flatten()]
    if name.endswith(".gate_up_proj_bias"):
        return torch.stack(dequantize(weight).chunk(2), -1).flatten(1)
    return weight


FAMILIES = {"gpt-oss": Family(_gpt_oss, NAMES, _restore)}
