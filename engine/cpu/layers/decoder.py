"""A whole model as a family describes it, and as the kernels read it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor, nn
from transformers import PreTrainedModel

from formwork.engine.cpu.builder import Builder
from formwork.engine.cpu.library import Struct


class Part(NamedTuple):
    """A mixer or a feed-forward part."""

    kind: int
    struct: Struct
    stateful: bool = False
    """Whether it writes to a cache."""


class Sublayer(NamedTuple):
    """residual = (residual + update_scale * output_norm(part(input_norm(residual)))) * residual_scale"""

    part: Part
    input_norm: Tensor | None
    output_norm: Tensor | None = None
    update_scale: float = 1.0
    residual_scale: float = 1.0


class LayerInputs(NamedTuple):
    """An input for each layer, made from a token's embedding and its row in a second table."""

    struct: Struct
    table: nn.Embedding
    table_scale: float
    image_token: int
    """Whose row in the table stands for an image's tokens."""


class Decoder(NamedTuple):
    """Norms are RMSNorms, given by their weights."""

    layers: Sequence[Sequence[Sublayer]]
    final_norm: Tensor
    epsilon: float
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    layer_inputs: LayerInputs | None = None


class Family(Protocol):
    def __call__(self, model: PreTrainedModel, builder: Builder) -> Decoder:
        """Packs a streamed model's layers. Raises `NotFusable` for a setting that the kernels lack."""


def pack_decoder(builder: Builder, decoder: Decoder, head: nn.Module) -> Struct:
    sublayers = [
        builder.new(
            "Sublayer",
            **sublayer._asdict() | {"part": sublayer.part.struct},
            kind=sublayer.part.kind,
            ends_layer=index if sublayer is layer[-1] else -1,
        )[0]
        for index, layer in enumerate(decoder.layers)
        for sublayer in layer
    ]
    parts = [sublayer.part for layer in decoder.layers for sublayer in layer]
    rotation_size = sum(2 * rope.count for rope in builder.ropes.values())
    builder.reserve(rotation_size)
    return builder.new(
        "Model",
        sublayers=builder.array("Sublayer", sublayers),
        sublayer_count=len(sublayers),
        last_stateful=max((index for index, part in enumerate(parts) if part.stateful), default=0),
        ropes=builder.array("Rope *", list(builder.ropes.values())),
        rope_count=len(builder.ropes),
        rotation_size=rotation_size,
        layer_inputs=decoder.layer_inputs and decoder.layer_inputs.struct,
        final_norm=decoder.final_norm,
        head=builder.head(head),
        width=len(decoder.final_norm),
        max_rank=builder.max_rank,
        epsilon=decoder.epsilon,
        embedding_scale=decoder.embedding_scale,
        logit_scale=decoder.logit_scale,
        logit_cap=decoder.logit_cap,
    )
