"""Data types for the layers that keep state between passes: attention, convolution and recurrence."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

from torch import Tensor, nn


@dataclass(frozen=True)
class AttentionLayer:
    cache: int
    """The index of the KV cache that the attention layer reads."""
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    scale: float
    window: int | None
    """The attention layer's sliding window in tokens, the query's own included. None is full attention."""
    softcap: float | None
    sinks: Tensor | None
    """The attention sinks: for each head, a score that joins the softmax and has no value."""
    stores_kv: bool = True
    """Whether the layer stores keys and values. False if it shares an earlier layer's."""


@dataclass(frozen=True, eq=False)
class Convolution:
    """A causal convolution with one short filter for each channel."""

    weight: Tensor
    """The convolution's filters, of shape (window, channels), the earliest position first."""
    bias: Tensor | None

    @classmethod
    def of(cls, module: nn.Conv1d) -> Self:
        return cls(module.weight[:, 0].T.float().contiguous(), module.bias)

    @property
    def window(self) -> int:
        return self.weight.shape[0]

    @property
    def channels(self) -> int:
        return self.weight.shape[1]

    def __call__(self, windows: Tensor) -> Tensor:
        """Convolves windows of shape (tokens, window, channels) to (tokens, channels), in fp32."""
        output = (windows.float() * self.weight).sum(1)
        return output if self.bias is None else output + self.bias


@dataclass(frozen=True, eq=False)
class RecurrentLayer:
    """A convolution, then a linear recurrence whose state is a (key_dim, value_dim) matrix for each head."""

    convolution: Convolution
    gates: int
    """How many of a recurrent layer's inputs for each token are gates, which bypass its convolution."""
    heads: int
    key_dim: int
    value_dim: int


@dataclass(frozen=True, eq=False)
class ScanRule:
    """The parameters of a recurrent layer, for a kernel that does its convolution and scan in one.

    The first gate of each head gives its time step, `softplus(gate + step_bias)`. Under the delta rule a
    second gives its `beta`. Tensors are in fp32, with a number for each head.
    """

    layer: RecurrentLayer
    delta: bool
    """Whether the recurrence is the gated delta rule. Otherwise it is Mamba2's."""
    key_heads: int
    starts: tuple[int, int, int]
    """Where the queries, the keys and the values start among a recurrent layer's channels."""
    decay_rates: Tensor
    step_bias: Tensor
    step_limits: tuple[float, float]
    skip: Tensor | None = None
    """A recurrent layer's skip connection: the share of each value that goes straight to the output."""


@dataclass
class StatefulLayers:
    attention: list[AttentionLayer] = field(default_factory=list)
    convolutions: list[Convolution] = field(default_factory=list)
    """The model's standalone short convolutions, whose past inputs are kept in a paged cache like KV."""
    recurrent: list[RecurrentLayer] = field(default_factory=list)

    @property
    def windows(self) -> list[int]:
        """Returns the window length of each cache pool after the main one."""
        sliding = {layer.window for layer in self.attention if layer.window}
        return sorted(sliding | {convolution.window for convolution in self.convolutions})

    @property
    def convolution_window(self) -> int:
        """Returns the window length that all of a model's convolutions share, or 0 if it has none."""
        return self.convolutions[0].window if self.convolutions else 0

    def pool(self, window: int | None) -> int:
        return self.windows.index(window) + 1 if window else 0


Attend = Callable[[AttentionLayer, Tensor, Tensor, Tensor], Tensor]
"""Stores a layer's keys and values, and attends. Every tensor is (tokens, heads, dim)."""

Scan = Callable[[ScanRule, Tensor], Tensor]
"""A recurrent layer's scan, from (tokens, channels and gates) to (tokens, heads times value_dim) in fp32."""
