"""The architectures that run fused. To add one, write a `Family` and list it here."""

from collections.abc import Callable, Iterator
from typing import Any

from formwork.engine.gpu.fused.body import FusedBody
from formwork.engine.gpu.fused.families import (
    gemma,
    gemma4,
    gpt_oss,
    granite,
    lfm2,
    llama,
    nemotron_h,
    qwen3_5,
)
from formwork.engine.models.layers import AttentionLayer

Family = Callable[[Any, Iterator[AttentionLayer]], FusedBody]
"""From the stock body, and its attention layers in the order in which they run. Raises `NotFusable`."""

FAMILIES: dict[str, Family] = {
    **dict.fromkeys(("llama", "mistral", "ministral3", "mixtral", "smollm3", "phi3"), llama.fuse),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), llama.fuse),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), qwen3_5.fuse),
    **dict.fromkeys(("granite", "granitemoe", "granitemoehybrid"), granite.fuse),
    **dict.fromkeys(("lfm2", "lfm2_moe"), lfm2.fuse),
    **dict.fromkeys(("gemma2", "gemma3_text"), gemma.fuse),
    "gemma4_text": gemma4.fuse,
    "gpt_oss": gpt_oss.fuse,
    "nemotron_h": nemotron_h.fuse,
}
"""By the `model_type` of the language model's config."""
