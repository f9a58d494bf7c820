"""The config of the narrower model that each tensor-parallel rank runs."""

from copy import deepcopy
from typing import Any

from transformers import PreTrainedConfig

from formwork.engine.families import family_of
from formwork.engine.models.architecture import refuse

DIVIDED = {
    "num_attention_heads": "attention heads",
    "intermediate_size": "MLP channels",
    "moe_intermediate_size": "channels of an expert",
}
"""The config sizes that tensor parallelism divides in every family, each with its name for errors."""
VOCABULARIES = ("vocab_size", "vocab_size_per_layer_input")


def shard_config(whole: PreTrainedConfig, ranks: int) -> PreTrainedConfig:
    """Builds the config of one rank's narrower model. Raises `ModelRefused` if the sizes don't divide."""
    if (own_sizes := family_of(whole.model_type).tensor_parallel) is None:
        refuse(whole, "--tensor-parallel does not support this architecture")
    config = deepcopy(whole)
    sizes = vars(config)
    if not sizes.get("head_dim"):
        sizes["head_dim"] = config.hidden_size // config.num_attention_heads
    overrides = config.to_dict().get("per_layer_config") or {}
    for each in sizes, *overrides.values():
        _divide(each, {**DIVIDED, **own_sizes}, whole, ranks)
    if overrides:
        config.per_layer_config = overrides
    if (config.pad_token_id or 0) >= config.vocab_size:
        config.pad_token_id = None
    return config


def _divide(sizes: dict[str, Any], divided: dict[str, str], whole: PreTrainedConfig, ranks: int) -> None:
    def divide(key: str, what: str) -> None:
        if sizes[key] % ranks:
            refuse(whole, f"--tensor-parallel {ranks} does not divide its {sizes[key]:,} {what}")
        sizes[key] //= ranks

    for key, what in divided.items():
        if sizes.get(key):
            divide(key, what)
    if kv_heads := sizes.get("num_key_value_heads"):
        # With fewer KV heads than ranks, each rank has a copy of the one that its queries read.
        sizes["num_key_value_heads"] = ranks if ranks % kv_heads == 0 else kv_heads
        divide("num_key_value_heads", "KV heads")
    for key in VOCABULARIES:
        if sizes.get(key):
            sizes[key] = -(-sizes[key] // ranks)
