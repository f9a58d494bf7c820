"""The forward pass through a model's fused GPU layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from formwork.engine.gpu.fused.norm import Norm, add_and_normalize
from formwork.engine.models.context import ForwardContext


@dataclass
class PassInputs:
    """The inputs that all fused layers of a pass share."""

    context: ForwardContext
    positions: Tensor
    embeddings: Tensor
    layer_inputs: Tensor | None
    """The per-layer embeddings of the pass's tokens, of shape (tokens, layers, width)."""
    rotations: dict[str | None, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """RoPE's cosines and sines by type of layer, computed by the first layer that needs them."""


Part = Callable[[Tensor, PassInputs], Tensor]
"""A fused sublayer's function, such as attention or an MLP, on hidden states (tokens, width)."""


class Sublayer(NamedTuple):
    """One residual step of a fused layer, such as its attention or its MLP.

    residual = (residual + update_scale * output_norm(part(input_norm(residual)))) * residual_scale
    """

    part: Part
    input_norm: Norm | None
    output_norm: Norm | None = None
    update_scale: float = 1.0
    residual_scale: float = 1.0


@dataclass
class FusedBody:
    """A decoder's layers as fused GPU kernels.

    One launch adds a sublayer's update, and normalizes the sum for the next.
    """

    embed: Callable[[Tensor], Tensor]
    """The model's token embedding: transformers' own module, so that its hooks run."""
    layers: Sequence[Sequence[Sublayer]]
    final_norm: Norm
    embedding_scale: float = 1.0
    layer_inputs: Callable[[Tensor, Tensor], Tensor] | None = None
    """The function that computes the per-layer input embeddings, from the tokens and their embeddings."""

    def __call__(self, tokens: Tensor, positions: Tensor, context: ForwardContext) -> Tensor:
        embeddings = self.embed(tokens[None])
        layer_inputs = self.layer_inputs(tokens, embeddings[0]) if self.layer_inputs else None
        inputs = PassInputs(context, positions, embeddings, layer_inputs)
        residual = embeddings[0] if self.embedding_scale == 1 else embeddings[0] * self.embedding_scale
        norms = iter([*(sublayer.input_norm for layer in self.layers for sublayer in layer), self.final_norm])
        residual, states = add_and_normalize(residual, None, next(norms))
        images = context.images
        for index, layer in enumerate(self.layers):
            for sublayer in layer:
                update = sublayer.part(states, inputs)
                if images and sublayer is layer[-1] and index < len(images.deepstack):
                    residual = residual.index_add(0, images.rows, images.deepstack[index])
                residual, states = add_and_normalize(residual, update, next(norms), *sublayer[2:])
        return states
