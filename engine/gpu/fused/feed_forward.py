"""The fused feed-forward parts of a layer: dense MLPs and MoE blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from formwork.engine.gpu.fused.body import Part, PassInputs
from formwork.engine.gpu.fused.linear import Linear
from formwork.engine.gpu.fused.norm import Norm, add_and_normalize
from formwork.engine.gpu.fused.router import Router


@dataclass
class Mlp:
    up: Linear
    activate: Callable[[Tensor], Tensor]
    down: Linear

    def __call__(self, states: Tensor, _: PassInputs) -> Tensor:
        return self.down(self.activate(self.up(states)))


@dataclass
class Moe:
    router: Router
    experts: Any
    """The transformers module that holds an MoE layer's experts, with a fused `forward`."""
    shared: Part | None = None
    shared_gate: Linear | None = None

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


@dataclass
class MoeBesideMlp:
    """An MoE block and a dense MLP that run in parallel, each with norms of its own."""

    router: Router
    experts: Any
    dense: Part
    dense_input: Norm
    router_input: Norm
    experts_input: Norm
    experts_output: Norm
    dense_output: Norm

    def __call__(self, residual: Tensor, inputs: PassInputs) -> Tensor:
        sparse = self.experts(self.experts_input(residual), *self.router(self.router_input(residual)))
        dense = self.dense_output(self.dense(self.dense_input(residual), inputs))
        return add_and_normalize(dense, sparse, None, self.experts_output)[0]
