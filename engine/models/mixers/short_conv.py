"""The gated short convolution, in plain torch."""

from typing import Any

from torch import Tensor

from formwork.engine.models.context import forward_context
from formwork.engine.models.layers import Convolution


class ShortConv:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.layer = Convolution.of(module.conv)

    def __call__(self, hidden_states: Tensor, **_: Any) -> Tensor:
        in_gate, out_gate, inputs = self.module.in_proj(hidden_states[0]).chunk(3, -1)
        mixed = forward_context.get().convolve(self.layer, in_gate * inputs)
        return self.module.out_proj(out_gate * mixed)[None]
