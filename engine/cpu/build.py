"""Builds the fused runner, or says why it can't be had."""

from formwork.engine.cpu.builder import Builder
from formwork.engine.cpu.runner import FusedRunner
from formwork.engine.errors import NotFusable
from formwork.engine.families import check_described, describe
from formwork.engine.families.spec.parts import Decoder, Moe
from formwork.engine.models.parity import Reference
from formwork.engine.options import EngineOptions
from formwork.engine.weights.checkpoint import Checkpoint
from formwork.engine.weights.stock import streamed_model

NOISY_TOLERANCE = 0.2
"""As a share of the logits' spread, like `Reference.tolerance`. Unrelated logits are off by 1.4."""
INT4_TOLERANCE = 0.7
"""The stock pass has the weights before rounding, and 4 bits move a small model's logits by 0.4."""


def build_fused_runner(checkpoint: Checkpoint, options: EngineOptions) -> FusedRunner:
    """The runner has been checked against the stock forward pass. Raises `NotFusable`."""
    check_described(checkpoint.config)
    model = streamed_model(checkpoint)
    decoder = describe(model)
    builder = Builder(checkpoint, model, options)
    runner = FusedRunner(model, decoder, builder, options)
    # The check reads every weight again. Only weights that have passed it are cached.
    if not builder.packer.is_cached:
        reference = Reference(model)
        tolerance = NOISY_TOLERANCE if _is_noisy(decoder, builder) else reference.tolerance
        if options.quantize == "int4":
            tolerance = INT4_TOLERANCE
        if not (error := reference.error(runner)) <= tolerance:
            raise NotFusable(f"their logits are {error:.1%} off the model's stock forward pass")
        builder.packer.finish()
    return runner


def _is_noisy(decoder: Decoder, builder: Builder) -> bool:
    """Products below 16 bits round their inputs too, and any rounding may send a token to another expert."""
    has_experts = any(isinstance(part, Moe) for part in decoder.parts)
    return has_experts or builder.packer.description not in ("16-bit", "float32")
