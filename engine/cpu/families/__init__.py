"""The architectures that the kernels run. To add one, write a `Family` and list it here."""

from formwork.engine.cpu.families import (
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    lfm2,
    llama,
    nemotron_h,
    phi3,
    qwen3_5,
)
from formwork.engine.cpu.layers.decoder import Family

FAMILIES: dict[str, Family] = {
    **dict.fromkeys(("llama", "mistral", "ministral3", "mixtral", "smollm3"), llama.pack),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), llama.pack),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), qwen3_5.pack),
    **dict.fromkeys(("granite", "granitemoe", "granitemoehybrid"), granite.pack),
    **dict.fromkeys(("lfm2", "lfm2_moe"), lfm2.pack),
    "gemma3_text": gemma3.pack,
    "gemma4_text": gemma4.pack,
    "gpt_oss": gpt_oss.pack,
    "nemotron_h": nemotron_h.pack,
    "phi3": phi3.pack,
}
"""By the `model_type` of the language model's config."""
