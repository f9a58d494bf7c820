"""MLPs, alone or as a mixture of experts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from formwork.engine.gpu.fused.activation import Activation
from formwork.engine.gpu.fused.body import Part, PassInputs
from formwork.engine.gpu.fused.linear import Linear, joined
from formwork.engine.gpu.fused.router import Router


@dataclass
class Mlp:
    up: Linear
    activate: Callable[[Tensor], Tensor]
    down: Linear

    def __call__(self, states: Tensor, _: PassInputs) -> Tensor:
        return self.down(self.activate(self.up(states)))


def gated_mlp(stock: Any, activation: Activation) -> Mlp:
    return Mlp(joined(stock.gate_proj, stock.up_proj), activation.gated, stock.down_proj)


@dataclass
class Mixture:
    router: Router
    experts: Any
    """The stock module, after `fuse_experts`."""
    activation: Activation
    shared: Part | None = None
    shared_gate: Linear | None = None

    def __post_init__(self) -> None:
        self.experts.forward.activate = self.activation.gated if self.experts.has_gate else self.activation

    def __call__(self, states: Tensor, inputs: PassInputs) -> Tensor:
        output = self.experts(states, *self.router(states))
        if self.shared is None:
            return output
        shared = self.shared(states, inputs)
        return (
            output.addcmul(self.shared_gate(states).sigmoid(), shared)
            if self.shared_gate
            else output + shared
        )
