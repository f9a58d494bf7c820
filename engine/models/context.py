"""What the hooks on transformers' layers know of the pass that is running."""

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
    """Stores a convolution's inputs, of shape (tokens, channels), and gives its outputs."""
    recurrence: RecurrentPass | None = None
    scan: Scan | None = None
    """The scan that fused recurrent layers use in place of `recurrence`."""
    adapters: Tensor | None = None
    """Each token's adapter, or -1 for the base model."""
    images: ImageRows | None = None


# Not an argument of the pass, because some models don't hand their keyword arguments down.
forward_context: ContextVar[ForwardContext] = ContextVar("forward context")
