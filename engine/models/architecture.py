"""What a model's config says about whether, and how far, it can run on a paged cache."""

from typing import NoReturn

from transformers import PreTrainedConfig

from formwork.engine.errors import ModelRefused

PAGED_LAYER_TYPES = {"full_attention", "sliding_attention"}
UNSTATED_CONTEXT = 2048


def refuse(config: PreTrainedConfig, reason: str) -> NoReturn:
    name = f"{config.name_or_path} ({config.model_type})" if config.name_or_path else config.model_type
    raise ModelRefused(f"Can't serve {name}: {reason}.")


def check_architecture(config: PreTrainedConfig) -> None:
    """Refuse what the config alone rules out, which needs no weights."""
    if config.is_encoder_decoder:
        refuse(config, "it is an encoder-decoder model, and only decoders are supported")
    if getattr(config, "quantization_config", None):
        refuse(config, "its checkpoint is quantized; use the 16-bit one")
    text = config.get_text_config()
    if others := set(getattr(text, "layer_types", None) or ()) - PAGED_LAYER_TYPES:
        kinds = ", ".join(sorted(others))
        refuse(config, f"it has {kinds} layers, and only full and sliding attention are supported")


def max_context(config: PreTrainedConfig) -> int:
    """The model's context, up to where RoPE's frequencies would start to depend on the longest row.

    Dynamic RoPE does that only beyond `max_position_embeddings`, LongRoPE beyond its original context.
    """
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    limits = [
        parameters["original_max_position_embeddings"]
        for parameters in by_layer_type or [rope]
        if parameters.get("rope_type") == "longrope"
    ]
    return min([getattr(text, "max_position_embeddings", None) or UNSTATED_CONTEXT, *limits])


def sliding_window(config: PreTrainedConfig, layer: int) -> int | None:
    """How many positions the layer's queries see, their own included. None means all."""
    text = config.get_text_config()
    # A checkpoint may carry the key although its architecture has no such setting.
    if not hasattr(type(text), "sliding_window"):
        return None
    layer_types = getattr(text, "layer_types", None)
    if layer_types and layer_types[layer] != "sliding_attention":
        return None
    return text.sliding_window or None
