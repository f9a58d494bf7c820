"""Mamba2, in plain torch. Its C is the scan's query, and its B the key."""

from typing import Any

from torch import Tensor
from torch.nn.functional import softplus

from formwork.engine.models.context import forward_context
from formwork.engine.models.layers import Convolution, RecurrentLayer
from formwork.engine.models.scan import ScanInputs


class Mamba2:
    def __init__(self, module: Any) -> None:
        self.module = module
        heads = module.num_heads
        self.layer = RecurrentLayer(
            Convolution.of(module.conv1d), heads, heads, module.ssm_state_size, module.head_dim
        )

    def __call__(self, hidden_states: Tensor, **_: Any) -> Tensor:
        module, layer, states = self.module, self.layer, hidden_states[0]
        recurrence = forward_context.get().recurrence
        assert recurrence
        width, group_width = module.intermediate_size, module.n_groups * layer.key_dim
        gate, mixed, steps = module.in_proj(states).split([width, module.conv_dim, layer.heads], 1)
        mixed, steps = recurrence.convolve(layer, mixed, steps)
        value, key, query = module.act(mixed).split([width, group_width, group_width], 1)
        value = value.unflatten(1, (layer.heads, -1))
        steps = softplus(steps + module.dt_bias).clamp(*module.time_step_limit)[..., None]
        log_decay = -module.A_log.float().exp()[:, None] * steps
        inputs = ScanInputs(self._heads(query), self._heads(key), value * steps, log_decay)
        output = recurrence.scan(layer, inputs) + module.D[:, None] * value[-len(states) :]
        return module.out_proj(module.norm(output.flatten(1), gate).to(states.dtype))[None]

    def _heads(self, states: Tensor) -> Tensor:
        groups = states.unflatten(1, (-1, self.layer.key_dim))
        return groups.repeat_interleave(self.layer.heads // groups.shape[1], 1)
