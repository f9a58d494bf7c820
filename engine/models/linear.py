"""Packs a model's weights for FBGEMM or oneDNN on the CPU, where `F.linear` is slow at a few rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from formwork.engine.models.memory import return_freed_memory
from formwork.engine.weights.quantized import Matrix, dequantize
from formwork.engine.weights.skeleton import holds_experts
from formwork.engine.weights.streaming import StreamedWeight

PART_WEIGHTS = 1 << 25
"""The most weights that are packed at once. A larger matrix goes in parts, each first converted to fp32."""
TYPICAL_ROWS = 16

Product = Callable[[Tensor], Tensor]
Pack = Callable[[Tensor], Product]


def _pack_half(weight: Tensor) -> Product:
    """Packs a matrix for FBGEMM, with fp16 weights and fp32 activations."""
    packed = torch.ops.quantized.linear_prepack_fp16(weight, None)
    return lambda states: torch.ops.quantized.linear_dynamic_fp16(states, packed)


def _pack_float(weight: Tensor) -> Product:
    """Packs a matrix for oneDNN, in fp32 throughout."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS)
    return lambda states: torch.ops.mkldnn._linear_pointwise(states, packed, None, "none", [], "")


def _copy_float(weight: Tensor) -> Product:
    copy = weight.clone()
    return lambda states: functional.linear(states, copy)


class _PackedLinear(nn.Module):
    def __init__(self, matrix: Matrix, bias: Tensor | None, pack: Pack) -> None:
        super().__init__()
        outputs, inputs = matrix.shape
        step = PART_WEIGHTS // inputs
        parts = (dequantize(matrix, slice(start, start + step)) for start in range(0, outputs, step))
        self._parts = [pack(part.contiguous()) for part in parts]
        self.bias = bias

    def forward(self, states: Tensor) -> Tensor:
        outputs = [part(states) for part in self._parts]
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)
        return output if self.bias is None else output + self.bias


class _PackedExperts(nn.Module):
    """Packed experts for the CPU, in place of transformers' module of experts."""

    def __init__(self, module: Any, pack: Pack) -> None:
        super().__init__()

        def packed(name: str) -> list[_PackedLinear]:
            weight = getattr(module, name)
            biases = getattr(module, f"{name}_bias") if module.has_bias else [None] * len(weight)
            return [_PackedLinear(weight.matrix(expert), bias, pack) for expert, bias in enumerate(biases)]

        self._ups, self._downs = packed("gate_up_proj" if module.has_gate else "up_proj"), packed("down_proj")
        self._activate = module._apply_gate if module.has_gate else module.act_fn

    def forward(self, states: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        chosen, order = experts.flatten().sort(stable=True)
        used, counts = (each.tolist() for each in chosen.unique_consecutive(return_counts=True))
        rows = order // experts.shape[1]

        def apply(matrices: list[_PackedLinear], inputs: Tensor) -> Tensor:
            parts = zip(used, inputs.split(counts), strict=True)
            return torch.cat([matrices[expert].forward(part) for expert, part in parts])

        outputs = apply(self._downs, self._activate(apply(self._ups, states[rows])))
        return torch.zeros_like(states).index_add_(0, rows, outputs * weights.flatten()[order, None])


class _MappedTable(StreamedWeight):
    """Embeddings that stay mapped from their file, so that only the rows in use are resident."""

    mapped: Matrix

    def matrix(self, expert: int | None = None) -> Matrix:
        return self.mapped


@torch.no_grad()
def pack_matrices(model: nn.Module, half: bool) -> str:
    """Packs the matrices of a `streamed_model`, which still computes in fp32. Returns their precision."""
    half = half and "fbgemm" in torch.backends.quantized.supported_engines
    pack = _pack_half if half else _pack_float if torch.backends.mkldnn.is_available() else _copy_float
    module: Any
    for name, module in list(model.named_modules()):
        if type(module) in (nn.Linear, Conv1D):
            matrix = module.weight.T if isinstance(module, Conv1D) else module.weight.matrix()
            packed = _PackedLinear(matrix, module.bias, pack)
            # Some models read their projections' dtype or shape. This stand-in has both, and no storage.
            packed.weight = torch.full((), torch.nan).expand(module.weight.shape)
            model.set_submodule(name, packed)
        elif holds_experts(module) and not module.has_post_expert_norm:
            model.set_submodule(name, _PackedExperts(module, pack))
            return_freed_memory()
        else:
            _load_own_weights(module)
    return "float16" if half else "float32"


def _load_own_weights(module: nn.Module) -> None:
    for name, weight in list(module.named_parameters(recurse=False)):
        if not isinstance(weight, StreamedWeight):
            continue
        if isinstance(module, nn.Embedding):
            module.weight = table = _MappedTable(weight.checkpoint, weight.key, weight.shape, False)
            table.mapped = weight.matrix()
        else:
            setattr(module, name, nn.Parameter(weight.clone(), requires_grad=False))
