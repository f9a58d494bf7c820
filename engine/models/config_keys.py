"""Refuses a model's config if it has a key that transformers would ignore, unless that is harmless.

The start-up check can't see such a setting, since both of its sides would ignore it.
"""

import inspect
import json
import re
import textwrap
from collections.abc import Collection, Iterator
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from formwork.engine.families import family_of
from formwork.engine.families.spec.family import ANY_VALUE, SameAs
from formwork.engine.models.architecture import refuse, rope_sets
from formwork.engine.weights.checkpoint import Checkpoint

NOT_THE_FORWARD_PASS = re.compile(
    r"^_|(^|_)(dropout|init|loss|aux|noise|jitter|grad|gradient|train|training|lora|mtp|vision|visual|audio"
    r"|image|video|mm|flash|fused|impl|implementation|cache|dtype|head_dim|intermediate_size"
    r"|initializer|nextn|kernels|bfloat16|bf16|fp16|perceiver|pixel)(_|$)"
)
"""Matches config keys that don't affect the forward pass: for training, other inputs, kernels or sizes."""
NOTES = re.compile(
    r"\w+_(token_ids?|token_index|version|path)|(unsloth|tokenizer|base_model|keys_to_ignore)\w*"
    r"|(model_)?name|organization|license|description|auto_map|custom_pipelines|transformers\.js_config"
    r"|is_\w+_config|task_specific_params|finetuning_task|num_logits_to_keep|output_past|padding_side"
    r"|pretraining_tp|[et]p_size|(model_max|max_seq|max_sequence|seq)_len(gth)?"
)
"""Matches the keys of a model's config in which tools, such as fine-tuners, leave notes."""
COMMON_IMPLIED = {
    "position_embedding_type": "rope",
    "max_window_layers": ANY_VALUE,
    "tie_word_embeddings": ANY_VALUE,  # A multimodal model's outer config states it too.
    # Models that were converted from another architecture keep this, and were trained on without it.
    "sliding_window": ANY_VALUE,
}
SPARE_ROPE_KEYS = {
    *("rope_type", "type", "rope_theta", "original_max_position_embeddings", "finetuned"),
    *("mrope_section", "mrope_interleaved"),
}
"""The RoPE keys that are never refused: those that every kind reads, and those with no effect on text."""


def check_keys(checkpoint: Checkpoint, ignored: Collection[str] = ()) -> None:
    """Refuses a config with a key that would be ignored.

    For an unlisted family, only RoPE's keys are checked.
    """
    config = checkpoint.outer_config.get_text_config()
    if not type(config).__module__.startswith("transformers.models."):
        return
    unread = dict(_unread_rope_keys(config))
    shown = {key: f"RoPE's {key}" for key in unread}
    if scaling := _outer_rope_scaling(checkpoint.outer_config, config):
        unread["rope_scaling"], shown["rope_scaling"] = scaling, "rope_scaling, outside its text_config,"
    if (family := family_of(checkpoint.config.model_type)).model_types:
        unread |= _unread_keys(config, {**COMMON_IMPLIED, **family.implied})
    if keys := [key for key in unread if key not in ignored]:
        values = (textwrap.shorten(json.dumps(unread[key], default=str), 80) for key in keys)
        settings = " and ".join(map("{} to {}".format, (shown.get(key, key) for key in keys), values))
        flags = " ".join(f"--ignore-config-key {key}" for key in keys)
        refuse(
            checkpoint.config,
            f"its config sets {settings}, which is not implemented for this architecture. "
            f"If the model doesn't need that, pass {flags}",
        )


def _unread_keys(config: PreTrainedConfig, implied: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    known = _keys_in_source(inspect.getfile(type(config))) | {field.name for field in fields(config)}
    known |= vars(GenerationConfig()).keys()
    for key, value in vars(config).items():
        if key in known or hasattr(type(config), key) or value is None:
            continue
        if key in implied:
            expected = getattr(config, each.key) if isinstance(each := implied[key], SameAs) else each
            if expected is not ANY_VALUE and value != expected:
                yield key, value
        elif not (NOT_THE_FORWARD_PASS.search(key) or NOTES.fullmatch(key) or _is_off(key, value)):
            yield key, value


def _unread_rope_keys(config: PreTrainedConfig) -> Iterator[tuple[str, Any]]:
    for rope in rope_sets(config):
        function = ROPE_INIT_FUNCTIONS.get(rope.get("rope_type"))
        known = _keys_in_source(inspect.getfile(type(config))) | SPARE_ROPE_KEYS
        known |= set(re.findall(r'"(\w+)"', inspect.getsource(function))) if function else set()
        for key, value in rope.items():
            if key not in known and not _is_off(key, value):
                yield key, value


def _outer_rope_scaling(outer: PreTrainedConfig, text: PreTrainedConfig) -> dict[str, Any] | None:
    """A multimodal config's own RoPE scaling, if its language model lacks it. Only that model's counts."""
    factors = [None, 1, *(rope.get("factor") for rope in rope_sets(text))]
    return next((rope for rope in rope_sets(outer) if rope.get("factor") not in factors), None)


def _is_off(key: str, value: Any) -> bool:
    """Whether a value in a model's config turns its feature off, as null or a factor of one does."""
    if key == "layer_types" and set(value) == {"full_attention"}:
        return True
    return not value or (value == 1 and key.endswith(("factor", "freq", "mod", "step")))


@cache
def _keys_in_source(config_file: str) -> frozenset[str]:
    """Returns the config keys that transformers' source for a model mentions, and so may read."""
    path = Path(config_file)
    keys = re.findall(r'(?:self\.|")(\w+)', path.read_text("utf-8"))
    for model in path.parent.glob("modeling_*.py"):
        keys += re.findall(r'(?:config\.|")(\w+)', model.read_text("utf-8"))
    return frozenset(keys)
