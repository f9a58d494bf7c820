"""MLPs, alone or as a mixture of experts."""

from typing import Any

import torch
from torch import Tensor

from formwork.engine.cpu.builder import Builder
from formwork.engine.cpu.layers.decoder import Part
from formwork.engine.cpu.library import Struct, ffi
from formwork.engine.errors import NotFusable

ACTIVATIONS = {
    "silu": "SILU",
    "swish": "SILU",
    "gelu_pytorch_tanh": "GELU_TANH",
    "gelu_new": "GELU_TANH",
    "relu2": "SQUARED_RELU",
    "clamped_swiglu": "CLAMPED_SWIGLU",
}
"""The kernels' names, by transformers'."""


def mlp(
    builder: Builder, activation: str, gate: Struct, up: Struct | None, down: Struct, **fields: Any
) -> Part:
    """down(activation(gate) * up). `fields` are further ones of `Mlp`."""
    if activation not in ACTIVATIONS:
        raise NotFusable(f"they lack the model's activation, {activation}")
    kernels = builder.kernels
    number = getattr(kernels, ACTIVATIONS[activation])
    return Part(kernels.MLP, builder.new("Mlp", gate=gate, up=up, down=down, activation=number, **fields))


def gated_mlp(builder: Builder, activation: str, module: Any) -> Part:
    return mlp(
        builder, activation, *map(builder.linear, (module.gate_proj, module.up_proj, module.down_proj))
    )


def joined_mlp(builder: Builder, activation: str, gate_up: Any, down: Any) -> Part:
    """`gate_up` gives the gates, and then the values that they gate."""
    gate, up = (builder.linear(gate_up, half) for half in _halves(gate_up.out_features))
    return mlp(builder, activation, gate, up, builder.linear(down))


def gated_experts(builder: Builder, activation: str, module: Any) -> list[Part]:
    count, outputs, _ = module.gate_up_proj.shape
    experts = []
    for index in range(count):
        gate, up = (builder.expert(module.gate_up_proj, index, half) for half in _halves(outputs))
        experts.append(mlp(builder, activation, gate, up, builder.expert(module.down_proj, index)))
    return experts


def mixture(
    builder: Builder,
    router: Any,
    experts: list[Part],
    top_k: int,
    shared: Part | None = None,
    scales: Tensor | float = 1.0,
    choice_bias: Tensor | None = None,
    renormalize: bool = True,
    **fields: Any,
) -> Part:
    """`fields` are further ones of `Mixture`."""
    first = experts[0].struct
    if not all(_reads_alike(builder, first, expert.struct) for expert in experts):
        raise NotFusable("the experts of one layer are quantized in different ways")
    builder.reserve(top_k * max(first.down.matrix.inputs, first.down.matrix.outputs))
    struct = builder.new(
        "Mixture",
        router=builder.linear(router, least="16-bit"),
        experts=builder.array("Mlp *", [expert.struct for expert in experts]),
        count=len(experts),
        top_k=top_k,
        shared=shared and shared.struct,
        scales=torch.ones(len(experts)) * scales,
        choice_bias=torch.zeros(len(experts)) if choice_bias is None else choice_bias,
        renormalize=renormalize,
        **fields,
    )
    return Part(builder.kernels.MIXTURE, struct)


def _halves(outputs: int) -> tuple[slice, slice]:
    return slice(0, outputs // 2), slice(outputs // 2, outputs)


def _reads_alike(builder: Builder, one: Struct, other: Struct) -> bool:
    """The kernels encode a row once for all experts."""
    return all(
        builder.kernels.same_encoding(ffi.addressof(a, "matrix"), ffi.addressof(b, "matrix"))
        for a, b in ((one.gate, other.gate), (one.up, other.up), (one.down, other.down))
        if a
    )
