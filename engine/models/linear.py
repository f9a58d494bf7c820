"""Packed weights for the generic runner on the CPU, where `F.linear` is slow at a few rows."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


class _HalfLinear(nn.Module):
    """FBGEMM: fp16 weights, fp32 activations."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)

    def forward(self, states: Tensor) -> Tensor:
        return torch.ops.quantized.linear_dynamic_fp16(states, self._packed)


class _FloatLinear(nn.Module):
    """oneDNN: fp32 throughout."""

    TYPICAL_ROWS = 16

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, self.TYPICAL_ROWS)
        self._bias = bias

    def forward(self, states: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(states, self._packed, self._bias, "none", [], "")


@torch.no_grad()
def pack_linear_maps(model: nn.Module, half: bool) -> str:
    """Make the model compute in fp32, on packed weights where torch has them. Returns their precision."""
    half = half and "fbgemm" in torch.backends.quantized.supported_engines
    if half or torch.backends.mkldnn.is_available():
        packed_type = _HalfLinear if half else _FloatLinear
        for name in [name for name, module in model.named_modules() if type(module) in (nn.Linear, Conv1D)]:
            module: Any = model.get_submodule(name)
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            bias = None if module.bias is None else module.bias.float()
            packed = packed_type(weight.float().contiguous(), bias)
            # Some models read their maps' dtype or shape. This stand-in has both, and no storage.
            packed.weight = torch.full((), torch.nan).expand(module.weight.shape)
            model.set_submodule(name, packed)
    model.float()
    return "float16" if half else "float32"
