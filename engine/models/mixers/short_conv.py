"""LFM2's gated short convolution."""

from typing import Any

from torch import Tensor, nn

from formwork.engine.models.context import forward_context
from formwork.engine.models.layers import Convolution


class ShortConv(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.stock = stock
        self.layer = Convolution.of(stock.conv)

    def forward(self, hidden_states: Tensor, **_: Any) -> Tensor:
        in_gate, out_gate, inputs = self.stock.in_proj(hidden_states[0]).chunk(3, -1)
        mixed = forward_context.get().convolve(self.layer, in_gate * inputs)
        return self.stock.out_proj(out_gate * mixed)[None]
