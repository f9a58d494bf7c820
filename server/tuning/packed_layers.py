"""Faster training on a CPU: the base model's frozen matrices go through the engine's packed products."""

from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn

from formwork.engine.cpu.modules import PackedLinear, new_packer
from formwork.engine.cpu.packed.packer import Packer


class _Product(torch.autograd.Function):
    """An autograd function for a matmul with a frozen, packed weight. Backward uses the packed transpose."""

    @staticmethod
    def forward(context: Any, states: Tensor, matrix: PackedLinear, transpose: PackedLinear) -> Tensor:
        context.transpose = transpose
        # Autograd allows no change in place to a view that is made here.
        product: Tensor = matrix(states).detach()
        return product

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.transpose(gradient), None, None


def pack_frozen_layers(model: Any) -> None:
    """Makes a PEFT model's frozen linear layers use the packed products. Raises `NotFusable`."""
    packer = new_packer("16-bit")
    for layer in model.modules():
        if isinstance(layer, LoraLinear) and type(layer.base_layer) is nn.Linear:
            _pack(layer.base_layer, packer)
            layer.base_layer.weight.data = torch.full((), torch.nan).expand_as(layer.base_layer.weight)
            layer.forward = partial(_adapted, layer)  # type: ignore[method-assign]
    if type(head := model.get_output_embeddings()) is nn.Linear:
        _pack(head, packer)


def _pack(layer: nn.Linear, packer: Packer) -> None:
    matrices = PackedLinear(packer, layer.weight, layer.bias), PackedLinear(packer, layer.weight.T)
    layer.forward = lambda states: _Product.apply(states, *matrices)  # type: ignore[method-assign, assignment]


def _adapted(layer: Any, states: Tensor) -> Tensor:
    """Computes a PEFT LoRA layer's output, adding the low-rank part in place, which saves three passes."""
    [name] = layer.active_adapters
    rows = states.flatten(0, -2)
    low_rank = layer.lora_A[name](rows) * layer.scaling[name]
    output: Tensor = layer.base_layer(rows).addmm_(low_rank, layer.lora_B[name].weight.T)
    return output.unflatten(0, states.shape[:-1])
