"""What must be known of an architecture to read its GGUF files."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedConfig

from formwork.engine.weights.gguf.metadata import Metadata
from formwork.engine.weights.quantized import Matrix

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


@dataclass(frozen=True)
class Family:
    config: Callable[[Metadata], dict[str, Any]]
    """The keywords of transformers' config, `model_type` among them."""
    names: dict[str, str] = field(default_factory=dict)
    """Additions to `NAMES`, and changes."""
    restore: Callable[[PreTrainedConfig, str, Matrix], Matrix] = lambda config, name, weight: weight
    """Undoes what llama.cpp's converter did to a parameter, or to one expert of it."""
    spare: tuple[str, ...] = ()
    """Tensors that a file may have although the model has no parameter for them."""
