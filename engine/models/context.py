"""The per-pass context through which the hooks on transformers' layers reach the caches and the batch."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

from torch import Tensor

from formwork.engine.models.images import ImageRows
from formwork.engine.models.layers import Attend, Convolution, Scan
from formwork.engine.models.recurrence import RecurrentPass


@dataclass(frozen=True)
class ForwardContext:
    attend: Attend
    convolve: Callable[[Convolution, Tensor], Tensor]
    """A function that caches a convolution's inputs, (tokens, channels), and gives its outputs."""
    recurrence: RecurrentPass | None = None
    scan: Scan | None = None
    """The Triton scan function that fused recurrent layers call, in place of `recurrence`."""
    adapters: Tensor | None = None
    """The index of each token's LoRA adapter, or -1 for the base model."""
    images: ImageRows | None = None


# Not an argument of the pass, because some models don't hand their keyword arguments down.
forward_context: ContextVar[ForwardContext] = ContextVar("forward context")
