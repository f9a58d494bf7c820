"""Builds the fused runner, or says why it can't be had."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from formwork.engine.cpu.library import Library, NotFusable
from formwork.engine.cpu.runner import FusedRunner
from formwork.engine.cpu.weights import check_family
from formwork.engine.models.parity import Reference
from formwork.engine.options import EngineOptions

INT8_TOLERANCE = 0.2
WIDENED_OUTPUTS = 512


class _InFloat32(TorchFunctionMode):
    """Runs a 16-bit model in fp32, widening a slice of one matrix at a time."""

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.linear:
            states, weight, bias = args
            output = torch.cat([function(states, part.float()) for part in weight.split(WIDENED_OUTPUTS)], -1)
            return output if bias is None else output + bias
        result = function(*args, **kwargs or {})
        return result.float() if function is functional.embedding else result


def build_fused_runner(model: PreTrainedModel, options: EngineOptions) -> FusedRunner:
    """Raises `NotFusable`, and leaves the model as it was."""
    check_family(model)
    weight_bits = 8 if options.quantize else 32 if options.dtype == "float32" else 16
    runner = FusedRunner(model, options, Library(weight_bits))
    with _InFloat32():
        reference = Reference(model)
    if not (error := reference.error(runner)) <= (
        INT8_TOLERANCE if options.quantize else reference.tolerance
    ):
        raise NotFusable(f"their logits are {error:.1%} off the model's stock forward pass")
    return runner
