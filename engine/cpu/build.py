"""Builds the fused runner, or says why it can't be had."""

import torch

from formwork.engine.cpu.builder import Builder
from formwork.engine.cpu.receipt import Receipt
from formwork.engine.cpu.runner import FusedRunner
from formwork.engine.errors import NotFusable
from formwork.engine.families import check_described, describe
from formwork.engine.models.parity import TOLERANCES, Reference
from formwork.engine.options import EngineOptions
from formwork.engine.weights.checkpoint import Checkpoint
from formwork.engine.weights.modules import streamed_model

QUANTIZED_TOLERANCE = 0.2
"""Products below 16 bits round their inputs too. Unrelated logits are off by 1.4 of their spread."""
INT4_TOLERANCE = 0.7
"""transformers' pass has the weights before rounding, and 4 bits move a small model's logits by 0.4."""


def build_fused_runner(checkpoint: Checkpoint, options: EngineOptions) -> FusedRunner:
    """Builds the fused CPU runner, and checks it against transformers' forward pass. Raises `NotFusable`."""
    check_described(checkpoint.config)
    model = streamed_model(checkpoint)
    decoder = describe(model)
    builder = Builder(checkpoint, model, options)
    runner = FusedRunner(model, decoder, builder, options)
    # The check reads every weight again, which takes most of a start with cached weights.
    receipt = Receipt(checkpoint, options) if builder.packer.has_cache else None
    if not (receipt and receipt.exists() and builder.packer.is_cached):
        reference = Reference(model)
        if not (error := reference.error(runner)) <= _tolerance(reference, checkpoint, builder, options):
            raise NotFusable(f"their logits are {error:.1%} off transformers' forward pass")
        builder.packer.finish()
        if receipt:
            receipt.write()
    return runner


def _tolerance(
    reference: Reference, checkpoint: Checkpoint, builder: Builder, options: EngineOptions
) -> float:
    if options.quantize == "int4":
        return INT4_TOLERANCE
    if builder.packer.description == "float32":
        return reference.tolerance
    return QUANTIZED_TOLERANCE if options.quantize or checkpoint.quantized else TOLERANCES[torch.float16]
