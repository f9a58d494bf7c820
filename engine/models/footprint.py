"""Counts the memory that a model's weights will take, and refuses a model that can't fit."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from torch import nn

from formwork.engine.models.architecture import refuse

if TYPE_CHECKING:
    from transformers import PreTrainedModel

ROUNDED_BITS = {"int4": 5.0, "int8": 8.5, "fp8": 8.0}
"""The bits that a weight takes with its scales, by the value of `--quantize`."""


@dataclass(frozen=True)
class Footprint:
    """How a runner stores weights, for estimating their memory."""

    plain_bits: int
    holds_embeddings: bool
    """Whether the runner keeps the embedding table in memory. The CPU's runners leave it in its file."""
    quantized_bits: Mapping[str, float] = field(default_factory=dict)
    """The bits for each weight, by name, of the matrices that stay as the checkpoint has quantized them."""
    can_round: bool = False
    """Whether the runner supports `--quantize`."""
    quantize: str | None = None

    def weight_bytes(self, skeleton: "PreTrainedModel") -> float:
        head = skeleton.get_output_embeddings()
        tables = {id(each.weight) for each in skeleton.modules() if isinstance(each, nn.Embedding)}
        bits = 0.0
        for name, weight in skeleton.named_parameters():
            is_head, is_table = head is not None and weight is head.weight, id(weight) in tables
            if is_table and not (is_head or self.holds_embeddings):
                continue
            rounding = "int8" if self.quantize and (is_head or is_table) else self.quantize
            plain = ROUNDED_BITS[rounding] if rounding and weight.ndim > 1 else self.plain_bits
            bits += weight.numel() * self.quantized_bits.get(name, plain)
        return bits / 8


def check_fits(skeleton: "PreTrainedModel", footprint: Footprint, free_bytes: int, place: str) -> None:
    if (needed := footprint.weight_bytes(skeleton)) <= free_bytes:
        return
    reason = (
        f"its {skeleton.num_parameters() / 1e9:.1f} billion weights need at least {needed / 1e9:.1f} GB, "
        f"and {place} has {free_bytes / 1e9:.1f} GB free"
    )
    for precision in ("int8", "int4") if footprint.can_round else ():
        if (size := replace(footprint, quantize=precision).weight_bytes(skeleton)) <= free_bytes:
            refuse(skeleton.config, f"{reason} (with --quantize {precision} they need {size / 1e9:.1f} GB)")
    refuse(skeleton.config, reason)
