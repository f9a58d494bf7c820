"""What a model's config says about how it runs on a paged cache."""

from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

from transformers import PreTrainedConfig, PreTrainedModel

from formwork.engine.errors import ModelRefused, NotFusable

Family = TypeVar("Family")

UNSTATED_CONTEXT = 2048
YARN_FAMILIES = {"qwen2", "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text", "smollm3"}
"""Their makers extend the context with YaRN, by up to `YARN_FACTOR`."""
YARN_FACTOR = 4
TRAINED_CONTEXTS = {40_960: 32_768}
"""Qwen3's config adds room for a prompt to the context that it was trained on, from which YaRN scales."""


def refuse(config: PreTrainedConfig, reason: str) -> NoReturn:
    name = f"{config.name_or_path} ({config.model_type})" if config.name_or_path else config.model_type
    raise ModelRefused(f"Can't serve {name}: {reason}.")


def fused_family(config: PreTrainedConfig, families: Mapping[str, Family]) -> Family:
    if config.model_type not in families:
        raise NotFusable(f"they don't cover the architecture {config.model_type}")
    return families[config.model_type]


def check_stock_layers(model: PreTrainedModel) -> None:
    """A family describes transformers' own layers, which a repository's code may have replaced."""
    if not type(model).__module__.startswith("transformers.models."):
        name, model_type = type(model).__name__, model.config.model_type
        raise NotFusable(f"{name} is not transformers' own model of the type {model_type}")


def max_context(config: PreTrainedConfig) -> int:
    """The most tokens that are served. RoPE's frequencies never depend on the longest row within it.

    Dynamic RoPE would do that beyond `max_position_embeddings`, and LongRoPE beyond its original context.
    """
    if chosen := getattr(config, "served_context", None):
        return chosen
    limits = [rope["original_max_position_embeddings"] for rope in _ropes(config, "longrope")]
    return min([stated_context(config), *limits])


def stated_context(config: PreTrainedConfig) -> int:
    """The longest context that the config provides for."""
    scaled = [
        int(rope["original_max_position_embeddings"] * (rope.get("factor") or 1))
        for rope in _ropes(config, "yarn")
    ]
    return max([getattr(config, "max_position_embeddings", None) or UNSTATED_CONTEXT, *scaled])


def set_max_context(config: PreTrainedConfig, tokens: int) -> None:
    """Edits the config so that a model built from it serves `tokens`, with one RoPE for all positions."""
    if tokens > stated_context(config):
        _add_yarn(config, tokens)
    for rope in _ropes(config, "longrope"):
        if tokens > rope["original_max_position_embeddings"]:
            rope["short_factor"] = rope["long_factor"]
    config.served_context = tokens


def sliding_window(config: PreTrainedConfig, layer: int) -> int | None:
    """How many positions the layer's queries see, their own included. None means all."""
    # A checkpoint may carry the key although its architecture has no such setting.
    if not hasattr(type(config), "sliding_window"):
        return None
    layer_types = getattr(config, "layer_types", None)
    if layer_types and layer_types[layer] != "sliding_attention":
        return None
    return config.sliding_window or None


def _add_yarn(config: PreTrainedConfig, tokens: int) -> None:
    limit = stated_context(config)
    trained = TRAINED_CONTEXTS.get(limit, limit)
    if config.model_type in YARN_FAMILIES and _ropes(config, "default"):
        limit = trained * YARN_FACTOR
    if tokens > limit:
        refuse(config, f"--max-context is {tokens:,}, and its context ends at {limit:,} tokens")
    config.max_position_embeddings = tokens
    for rope in _ropes(config, "default"):
        rope.update(rope_type="yarn", factor=tokens / trained, original_max_position_embeddings=trained)


def _ropes(config: PreTrainedConfig, kind: str) -> list[dict[str, Any]]:
    """The config's sets of RoPE parameters of one kind. It has one set, or one for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    sets = [value for value in rope.values() if isinstance(value, dict)] or [rope]
    return [each for each in sets if each.get("rope_type") == kind]
