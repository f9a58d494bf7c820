"""The gated delta net, in plain torch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus
from transformers.activations import ACT2FN

from formwork.engine.models.context import forward_context
from formwork.engine.models.layers import Convolution, RecurrentLayer
from formwork.engine.models.scan import ScanInputs

_NORM_EPSILON = 1e-6


class GatedDeltaNet:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.activation = ACT2FN[module.activation]
        heads = module.num_v_heads
        self.layer = RecurrentLayer(
            Convolution.of(module.conv1d), 2 * heads, heads, module.head_k_dim, module.head_v_dim
        )

    def __call__(self, hidden_states: Tensor, **_: Any) -> Tensor:
        module, layer, states = self.module, self.layer, hidden_states[0]
        recurrence = forward_context.get().recurrence
        assert recurrence
        gates = torch.cat([module.in_proj_a(states), module.in_proj_b(states)], 1)
        mixed, gates = recurrence.convolve(layer, module.in_proj_qkv(states), gates)
        query, key, value = self.activation(mixed).split(
            [module.key_dim, module.key_dim, module.value_dim], 1
        )
        decay, beta = gates.chunk(2, 1)
        inputs = ScanInputs(
            query=self._unit_heads(query) * layer.key_dim**-0.5,
            key=self._unit_heads(key),
            value=value.unflatten(1, (layer.heads, -1)),
            log_decay=(-module.A_log.float().exp() * softplus(decay + module.dt_bias))[..., None],
            beta=beta.sigmoid()[..., None],
        )
        output = recurrence.scan(layer, inputs).to(states.dtype)
        output = module.norm(output, module.in_proj_z(states).view(output.shape))
        return module.out_proj(output.flatten(1))[None]

    def _unit_heads(self, states: Tensor) -> Tensor:
        heads = states.unflatten(1, (-1, self.layer.key_dim))
        heads = heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + _NORM_EPSILON)
        return heads.repeat_interleave(self.layer.heads // heads.shape[1], 1)
