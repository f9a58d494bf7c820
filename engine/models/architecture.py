"""What a model's config says about how it runs on a paged cache."""

from typing import Any, NoReturn

from transformers import PreTrainedConfig

from formwork.engine.errors import ModelRefused
from formwork.engine.families import family_of

UNSTATED_CONTEXT = 2048


def refuse(config: PreTrainedConfig, reason: str) -> NoReturn:
    name = f"{config.name_or_path} ({config.model_type})" if config.name_or_path else config.model_type
    raise ModelRefused(f"Can't serve {name}: {reason}.")


def max_context(config: PreTrainedConfig) -> int:
    """Returns the longest context that is served.

    Within it, RoPE's frequencies never depend on the longest row. Dynamic RoPE's would beyond
    `max_position_embeddings`, and LongRoPE's beyond its original context.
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
    """Returns a layer's sliding window in tokens, the query's own included, or None for full attention."""
    # A checkpoint may carry the key although its architecture has no such setting.
    if not hasattr(type(config), "sliding_window"):
        return None
    layer_types = getattr(config, "layer_types", None)
    if layer_types and layer_types[layer] != "sliding_attention":
        return None
    return config.sliding_window or None


def _add_yarn(config: PreTrainedConfig, tokens: int) -> None:
    limit, family = stated_context(config), family_of(config.model_type)
    trained = family.trained_contexts.get(limit, limit)
    if _ropes(config, "default"):
        limit = trained * family.yarn_factor
    if tokens > limit:
        refuse(config, f"--max-context is {tokens:,}, and its context ends at {limit:,} tokens")
    config.max_position_embeddings = tokens
    for rope in _ropes(config, "default"):
        rope.update(rope_type="yarn", factor=tokens / trained, original_max_position_embeddings=trained)


def rope_sets(config: PreTrainedConfig) -> list[dict[str, Any]]:
    """The config's sets of RoPE parameters. It has one set, or one for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [value for value in rope.values() if isinstance(value, dict)] or [rope]


def _ropes(config: PreTrainedConfig, kind: str) -> list[dict[str, Any]]:
    return [each for each in rope_sets(config) if each.get("rope_type") == kind]
