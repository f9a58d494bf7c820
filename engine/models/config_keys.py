"""Refuses a config with a setting that changes the model's arithmetic, and that transformers would ignore.

The start-up check can't see such a setting, since both of its sides would ignore it.
"""

import inspect
import json
import re
from collections.abc import Iterator
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from formwork.engine.families import family_of
from formwork.engine.families.spec.family import ANY_VALUE, SameAs
from formwork.engine.models.architecture import refuse, rope_sets
from formwork.engine.weights.checkpoint import Checkpoint

ARITHMETIC = re.compile(
    r"(^|_)(m?rope|rotary|alibi|position_embedding_type|attn|attention|qk|qkv|window|sliding|bidirectional"
    r"|sparse|\w*norm\w*|eps|epsilon|scales?|scaling|multiplier|(soft)?cap(ping)?|clip|clamp|bias|act"
    r"|activation|swiglu|gate|gating|router|routing|scoring|topk|moe|experts?|logits?|residual|loops?"
    r"|quantization|compression)(_|$)"
)
"""The words of settings that a forward pass reads. Tools also leave notes of all kinds in a config."""
NOT_THE_FORWARD_PASS = re.compile(
    r"^_|(^|_)(dropout|init|loss|aux|noise|jitter|grad|gradient|train|training|lora|mtp|vision|visual|audio"
    r"|image|video|mm|flash|fused|impl|implementation|cache|dtype|head_dim|intermediate_size)(_|$)"
)
"""The words of settings for training, for other inputs, for a choice of kernel, or of a tensor's size."""
COMMON_IMPLIED = {
    "position_embedding_type": "rope",
    "max_window_layers": ANY_VALUE,
    # Models that were converted from another architecture keep this, and were trained on without it.
    "sliding_window": ANY_VALUE,
}
SPARE_ROPE_KEYS = {
    *("rope_type", "type", "rope_theta", "original_max_position_embeddings", "finetuned"),
    *("mrope_section", "mrope_interleaved"),
}
"""What every kind of RoPE reads, and what has no effect on text."""


def check_keys(checkpoint: Checkpoint) -> None:
    """Of an unlisted family only RoPE is checked, since the leftovers in its configs are not known."""
    config = checkpoint.outer_config.get_text_config()
    if not type(config).__module__.startswith("transformers.models."):
        return
    unread = list(_unread_rope_keys(config))
    if (family := family_of(checkpoint.config.model_type)).model_types:
        unread += _unread_keys(config, {**COMMON_IMPLIED, **family.implied})
    if unread:
        key, value = unread[0]
        refuse(
            checkpoint.config,
            f"its config sets {key} to {json.dumps(value, default=str)}, which is not implemented for this "
            "architecture. If the model doesn't need that, remove it from config.json",
        )


def _unread_keys(config: PreTrainedConfig, implied: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    known = _keys_in_source(inspect.getfile(type(config))) | {field.name for field in fields(config)}
    for key, value in vars(config).items():
        if key in known or hasattr(type(config), key) or value is None:
            continue
        if key in implied:
            expected = getattr(config, each.key) if isinstance(each := implied[key], SameAs) else each
            if expected is not ANY_VALUE and value != expected:
                yield key, value
        elif ARITHMETIC.search(key) and not NOT_THE_FORWARD_PASS.search(key) and not _is_off(key, value):
            yield key, value


def _unread_rope_keys(config: PreTrainedConfig) -> Iterator[tuple[str, Any]]:
    for rope in rope_sets(config):
        function = ROPE_INIT_FUNCTIONS.get(rope.get("rope_type"))
        known = _keys_in_source(inspect.getfile(type(config))) | SPARE_ROPE_KEYS
        known |= set(re.findall(r'"(\w+)"', inspect.getsource(function))) if function else set()
        for key, value in rope.items():
            if key not in known and not _is_off(key, value):
                yield f"RoPE's {key}", value


def _is_off(key: str, value: Any) -> bool:
    """Whether the value is empty, or a factor or a period of one."""
    return not value or (value == 1 and key.endswith(("factor", "freq", "mod", "step")))


@cache
def _keys_in_source(config_file: str) -> frozenset[str]:
    """The keys that the code of a config and of its model may read."""
    path = Path(config_file)
    keys = re.findall(r'(?:self\.|")(\w+)', path.read_text("utf-8"))
    for model in path.parent.glob("modeling_*.py"):
        keys += re.findall(r'(?:config\.|")(\w+)', model.read_text("utf-8"))
    return frozenset(keys)
