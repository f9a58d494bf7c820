"""Mamba2, as in Granite 4 H, Nemotron H and Bamba. Its C is the scan's query, and its B the key."""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import softplus

from formwork.engine.models.context import forward_context
from formwork.engine.models.layers import Convolution, RecurrentLayer
from formwork.engine.models.scan import ScanInputs


class Mamba2(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.stock = stock
        heads = stock.num_heads
        self.layer = RecurrentLayer(
            Convolution.of(stock.conv1d), heads, heads, stock.ssm_state_size, stock.head_dim
        )

    def forward(self, hidden_states: Tensor, **_: Any) -> Tensor:
        stock, layer, states = self.stock, self.layer, hidden_states[0]
        recurrence = forward_context.get().recurrence
        assert recurrence
        width, group_width = stock.intermediate_size, stock.n_groups * layer.key_dim
        gate, mixed, steps = stock.in_proj(states).split([width, stock.conv_dim, layer.heads], 1)
        mixed, steps = recurrence.convolve(layer, mixed, steps)
        value, key, query = stock.act(mixed).split([width, group_width, group_width], 1)
        value = value.unflatten(1, (layer.heads, -1))
        steps = softplus(steps + stock.dt_bias).clamp(*stock.time_step_limit)[..., None]
        log_decay = -stock.A_log.float().exp()[:, None] * steps
        inputs = ScanInputs(self._heads(query), self._heads(key), value * steps, log_decay)
        output = recurrence.scan(layer, inputs) + stock.D[:, None] * value[-len(states) :]
        return stock.out_proj(stock.norm(output.flatten(1), gate).to(states.dtype))[None]

    def _heads(self, states: Tensor) -> Tensor:
        groups = states.unflatten(1, (-1, self.layer.key_dim))
        return groups.repeat_interleave(self.layer.heads // groups.shape[1], 1)
