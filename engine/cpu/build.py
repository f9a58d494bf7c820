"""Builds the fused CPU runner, or says why the model or the machine rules it out."""

from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import torch

from formwork.caching import CacheEntry
from formwork.engine.cpu.builder import Builder
from formwork.engine.cpu.compiler import describe_target
from formwork.engine.cpu.lower import lower
from formwork.engine.cpu.plan import Plan
from formwork.engine.cpu.runner import FusedRunner
from formwork.engine.errors import NotFusable
from formwork.engine.families import check_described
from formwork.engine.models.memory import free_host_bytes
from formwork.engine.models.parity import TOLERANCES, Reference
from formwork.engine.options import EngineOptions
from formwork.engine.weights.checkpoint import Checkpoint
from formwork.engine.weights.lora import Adapter
from formwork.engine.weights.modules import streamed_model

QUANTIZED_TOLERANCE = 0.2
"""The start-up check's tolerance for quantized weights, whose products round their inputs too.

Unrelated logits are off by 1.4 of their spread.
"""
INT4_TOLERANCE = 0.7
"""The start-up check's tolerance for `--quantize int4`.

transformers' pass has the weights before rounding, and 4 bits move a small model's logits by 0.4.
"""
SOURCES = [
    *(f"engine/{package}/**/*.py" for package in ("cache", "cpu", "families", "models", "weights")),
    "engine/cpu/kernels/*.[ch]",
]
"""The source files that can change a model's plan, or the outcome of the start-up check."""
LIBRARIES = ("cffi", "gguf", "numpy", "torch", "transformers")
SETTINGS = {
    *("tensor_parallel", "fused", "dtype", "quantize", "kv_cache_dtype", "max_context"),
    *("trust_remote_code", "ignore_config_key"),
}


class _Passed(NamedTuple):
    fingerprint: str | None
    target: bytes
    weight_bytes: int
    plan: Plan


class Receipt:
    """The cached plan of a model that passed the start-up checks, with these settings and this code."""

    def __init__(self, checkpoint: Checkpoint, options: EngineOptions) -> None:
        self._checkpoint = checkpoint
        # The fingerprint is no part of the name: it reads all weights, and a new model may yet be refused.
        inputs = checkpoint.name, checkpoint.config.to_json_string(), options.model_dump(include=SETTINGS)
        self._entry = CacheEntry[_Passed]("plans", inputs, SOURCES, LIBRARIES)

    @cached_property
    def plan(self) -> Plan | None:
        """Returns the cached plan, or None if there is none or the weights no longer fit the memory."""
        with suppress(NotFusable):
            if (
                (passed := self._entry.read())
                and passed.weight_bytes <= free_host_bytes()
                and passed.target == describe_target()
                and passed.fingerprint == self._checkpoint.fingerprint
            ):
                return passed.plan
        return None

    def write(self, plan: Plan, weight_bytes: int) -> None:
        self._entry.write(_Passed(self._checkpoint.fingerprint, describe_target(), weight_bytes, plan))


def build_fused_runner(
    checkpoint: Checkpoint, adapters: list[Adapter], options: EngineOptions, receipt: Receipt | None = None
) -> FusedRunner:
    """Builds the fused CPU runner, and checks it against transformers' forward pass. Raises `NotFusable`.

    With a `receipt` that has a plan, and with cached weights, transformers' model is not even imported.
    """
    check_described(checkpoint.config)
    builder = Builder(checkpoint, adapters, options)
    if receipt and receipt.plan and builder.packer.is_cached:
        return FusedRunner(receipt.plan, builder, checkpoint, options)
    model = streamed_model(checkpoint)
    plan = lower(model, builder.kernels)
    runner = FusedRunner(plan, builder, checkpoint, options)
    reference = Reference(model)
    if not (error := reference.error(runner)) <= _tolerance(reference, checkpoint, builder, options):
        raise NotFusable(f"their logits are {error:.1%} off transformers' forward pass")
    builder.packer.finish()
    if receipt and builder.packer.has_cache:
        receipt.write(plan, builder.packer.nbytes)
    return runner


def _tolerance(
    reference: Reference, checkpoint: Checkpoint, builder: Builder, options: EngineOptions
) -> float:
    if options.quantize == "int4":
        return INT4_TOLERANCE
    if builder.packer.description == "float32":
        return reference.tolerance
    return QUANTIZED_TOLERANCE if options.quantize or checkpoint.quantized else TOLERANCES[torch.float16]
