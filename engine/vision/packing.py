"""Runs a vision tower's projections and attention on the fused CPU path's 16-bit kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.activations import GELUTanh
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from formwork.engine.cpu.modules import PackedLinear, attend_all, new_packer

ATTENTION = "formwork_vision"
GELU_AFTER = {"fc1": "activation_fn", "linear_fc1": "act_fn"}
"""The attribute names of a vision MLP's first projection and of its activation, for fusing GELU."""


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **settings: Any,
) -> tuple[Tensor, None]:
    """Runs a vision tower's attention on the CPU kernel, as one of transformers' attention functions."""
    if attention_mask is not None or len(query) > 1 or not query.shape == key.shape == value.shape:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **settings)
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    return attend_all(query, key, value, settings.get("scaling") or query.shape[-1] ** -0.5)[None], None


AttentionInterface.register(ATTENTION, _attend)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)


def pack_tower(model: PreTrainedModel) -> None:
    """Moves an fp32 vision tower onto the CPU kernels. Raises `NotFusable` before any change."""
    packer = new_packer("16-bit")
    model.set_attn_implementation({"vision_config": ATTENTION})
    for parent in list(model.modules()):
        if isinstance(parent, nn.Conv2d):
            # The patches then come out token by token. Every later sum and norm inherits their layout.
            parent.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        for name, child in list(parent.named_children()):
            if type(child) is nn.Linear and not child.weight.is_meta:
                if gelu := isinstance(getattr(parent, GELU_AFTER.get(name, ""), None), GELUTanh):
                    setattr(parent, GELU_AFTER[name], nn.Identity())
                setattr(parent, name, PackedLinear(packer, child.weight, child.bias, gelu))
