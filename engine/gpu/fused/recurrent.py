"""The mixers that aren't attention. Each takes one of the stand-ins of `models/mixers`."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from formwork.engine.errors import NotFusable
from formwork.engine.gpu.fused.body import Part, PassInputs
from formwork.engine.gpu.fused.linear import Linear, joined
from formwork.engine.gpu.fused.norm import Norm, normalize_gated
from formwork.engine.models.layers import ScanRule


@dataclass
class _Recurrent:
    project: Linear
    """Gives the output's gates, and then the inputs of the scan."""
    rule: ScanRule
    norm: Norm
    norm_group: int
    output: Linear

    def __call__(self, states: Tensor, inputs: PassInputs) -> Tensor:
        assert inputs.context.scan
        gates, mixed = self.project(states).tensor_split([len(self.norm.weight)], 1)
        scanned = inputs.context.scan(self.rule, mixed)
        return self.output(normalize_gated(scanned, gates, self.norm, self.norm_group, not self.rule.delta))


def short_convolution(mixer: Any) -> Part:
    return lambda states, _: mixer(states[None])[0]


def gated_delta_net(mixer: Any) -> Part:
    stock, layer = _with_silu(mixer.stock), mixer.layer
    rule = ScanRule(
        layer,
        delta=True,
        key_heads=stock.num_k_heads,
        starts=(0, stock.key_dim, 2 * stock.key_dim),
        decay_rates=stock.A_log.float().exp(),
        step_bias=stock.dt_bias.float(),
        step_limits=(0.0, math.inf),
    )
    project = joined(stock.in_proj_z, stock.in_proj_qkv, stock.in_proj_a, stock.in_proj_b)
    weight, epsilon = Norm.of(stock.norm)
    return _Recurrent(
        project, rule, Norm(weight.repeat(layer.heads), epsilon), layer.value_dim, stock.out_proj
    )


def mamba2(mixer: Any) -> Part:
    """Mamba's x, B and C are the values, the keys and the queries."""
    stock, layer = _with_silu(mixer.stock), mixer.layer
    width = stock.intermediate_size
    rule = ScanRule(
        layer,
        delta=False,
        key_heads=stock.n_groups,
        starts=(width + stock.n_groups * layer.key_dim, width, 0),
        decay_rates=stock.A_log.float().exp(),
        step_bias=stock.dt_bias.float(),
        step_limits=stock.time_step_limit,
        skip=stock.D.float(),
    )
    return _Recurrent(stock.in_proj, rule, Norm.of(stock.norm), stock.norm.group_size, stock.out_proj)


def _with_silu(stock: Any) -> Any:
    if stock.activation not in ("silu", "swish"):
        raise NotFusable(f"the activation of the model's convolutions is {stock.activation}, not silu")
    return stock
