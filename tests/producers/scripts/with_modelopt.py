"""Quantizes with NVIDIA's Model Optimizer.

On a CPU it exports NVFP4 and MXFP8, but can't run a model in them. So for those the weights are first made
values that the format holds exactly, and the model runs with them as they are.
"""

from copy import deepcopy

import modelopt.torch.quantization as mtq
import torch
from jobs import load, logits, run
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.unified_export_hf import requantize_resmooth_fused_llm_layers
from modelopt.torch.quantization.nn import TensorQuantizer

LEVELS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
BLOCK_SCALES = torch.tensor([160.0, 208.0, 288.0, 352.0, 448.0])
"""The block scales to use: values of E4M3, with its largest."""


def produce(source, output, tokens, preset, exact_in=None, overrides=()):
    model, config = load(source), deepcopy(getattr(mtq, preset))
    config["quant_cfg"] += map(with_format, overrides)
    if exact_in:
        make_exact(model, BLOCK_SCALES if exact_in == "nvfp4" else torch.tensor([128.0, 256.0]))
    mtq.quantize(model, config, lambda model: logits(model, tokens))
    for module in model.modules():
        if isinstance(module, TensorQuantizer) and module.num_bits == (4, 3) and module.amax is not None:
            # Else some weights lie halfway between two of FP8's values, and the export rounds them otherwise.
            module.amax = module.amax * 1.001
    export_hf_checkpoint(deepcopy(model), export_dir=output)
    # The export gives the projections of one input a common scale.
    requantize_resmooth_fused_llm_layers(model)
    for name, module in model.named_modules():
        if isinstance(module, TensorQuantizer) and (
            "input_quantizer" in name or (module.block_sizes or {}).get("type") == "dynamic"
        ):
            module.disable()
    return logits(model, tokens)


def with_format(override):
    """An override may take the weights' format from the preset that it names under "like"."""
    if preset := override.pop("like", None):
        entries = getattr(mtq, preset)["quant_cfg"]
        override["cfg"] = next(
            each["cfg"] for each in entries if each["quantizer_name"] == "*weight_quantizer"
        )
    return override


def make_exact(model, block_scales):
    """Sets weights to values that NVFP4 holds exactly.

    Each block of 16 inputs has FP4's largest level, and each matrix a power of two of its own.
    """
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight.ndim in (2, 3) and "bias" not in name and weight.shape[-1] % 16 == 0:
                matrices = weight.data.mT if getattr(module, "is_transposed", False) else weight.data
                *stack, outputs, inputs = matrices.shape
                grid = (*stack, outputs, inputs // 16)
                levels = LEVELS[torch.randint(len(LEVELS), (*grid, 16))]
                levels[..., 5] = 6
                levels *= torch.randint(2, levels.shape) * 2 - 1
                scales = block_scales[torch.randint(len(block_scales), (*grid, 1))]
                powers = 2.0 ** torch.randint(-14, -12, (*stack, 1, 1))
                matrices.copy_((levels * scales).flatten(-2) * powers)


run(produce)
