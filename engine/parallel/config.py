"""The config of the narrower model that each rank runs."""

from copy import deepcopy
from typing import Any

from transformers import PreTrainedConfig

from formwork.engine.models.architecture import refuse

FAMILIES = {
    *("llama", "mistral", "ministral3", "mixtral", "smollm3", "phi3", "seed_oss", "gpt_oss"),
    *("qwen2", "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"),
    *("gemma2", "gemma3_text", "gemma4_text", "granite", "granitemoe", "granitemoehybrid"),
    *("glm4_moe", "deepseek_v3", "nemotron_h"),
}
"""A list, since a cut can be wrong with every shape right, as where one norm spans all heads."""
DIVIDED = {
    "num_attention_heads": "attention heads",
    "linear_num_key_heads": "recurrent key heads",
    "linear_num_value_heads": "recurrent value heads",
    "mamba_num_heads": "Mamba heads",
    "n_groups": "Mamba groups",
    "intermediate_size": "MLP channels",
    "moe_intermediate_size": "channels of an expert",
    "shared_intermediate_size": "channels of the shared expert",
    "shared_expert_intermediate_size": "channels of the shared expert",
    "moe_shared_expert_intermediate_size": "channels of the shared expert",
}
VOCABULARIES = ("vocab_size", "vocab_size_per_layer_input")


def shard_config(whole: PreTrainedConfig, ranks: int) -> PreTrainedConfig:
    """Raises `ModelRefused` where the model can't be cut into so many equal parts."""
    if whole.model_type not in FAMILIES:
        refuse(whole, "--tensor-parallel does not support this architecture")
    config = deepcopy(whole)
    sizes = vars(config)
    if not sizes.get("head_dim"):
        sizes["head_dim"] = config.hidden_size // config.num_attention_heads
    overrides = config.to_dict().get("per_layer_config") or {}
    for each in sizes, *overrides.values():
        _divide(each, whole, ranks)
    if overrides:
        config.per_layer_config = overrides
    if (config.pad_token_id or 0) >= config.vocab_size:
        config.pad_token_id = None
    return config


def _divide(sizes: dict[str, Any], whole: PreTrainedConfig, ranks: int) -> None:
    def divide(key: str, what: str) -> None:
        if sizes[key] % ranks:
            refuse(whole, f"--tensor-parallel {ranks} does not divide its {sizes[key]:,} {what}")
        sizes[key] //= ranks

    for key, what in DIVIDED.items():
        if sizes.get(key):
            divide(key, what)
    if kv_heads := sizes.get("num_key_value_heads"):
        # With fewer KV heads than ranks, each rank has a copy of the one that its queries read.
        sizes["num_key_value_heads"] = ranks if ranks % kv_heads == 0 else kv_heads
        divide("num_key_value_heads", "KV heads")
    for key in VOCABULARIES:
        if sizes.get(key):
            sizes[key] = -(-sizes[key] // ranks)
