"""Refuses a model that can't be served, from its config alone and so before its weights are downloaded."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

from formwork.engine.families import MIXER_KINDS
from formwork.engine.models.architecture import refuse
from formwork.engine.models.config_keys import check_keys
from formwork.engine.weights.checkpoint import Checkpoint
from formwork.engine.weights.files import refusing
from formwork.engine.weights.gguf.checkpoint import GgufCheckpoint
from formwork.engine.weights.skeleton import build_skeleton

if TYPE_CHECKING:
    from transformers import PreTrainedModel

PLAIN_LAYER_TYPES = {"full_attention", "sliding_attention", "mlp", "moe"}
MIXER_LAYER_TYPES = {"linear_attention", "conv"}
OTHER_HEADS = ("Classification", "ForMaskedLM", "ForQuestionAnswering", "ForMultipleChoice")


def check_supported(checkpoint: Checkpoint, ignored_keys: Collection[str] = ()) -> "PreTrainedModel":
    """Refuses a model that can't be served, and otherwise returns it without its weights."""
    config = checkpoint.config
    _check_kind(config, checkpoint.outer_config.architectures or [])
    with refusing(checkpoint.name):
        skeleton = build_skeleton(config, trust_remote_code=checkpoint.trust_remote_code)
    _check_layers(skeleton)
    if skeleton.get_decoder() is skeleton:
        refuse(config, "transformers doesn't give its decoder apart from its output head")
    # A GGUF file's own keys were checked as its config was made from them.
    is_gguf = isinstance(checkpoint, GgufCheckpoint)
    if type(skeleton).__module__.startswith("transformers.models.") and not is_gguf:
        check_keys(checkpoint, ignored_keys)
    return skeleton


def _check_kind(config: PreTrainedConfig, architectures: list[str]) -> None:
    if config.is_encoder_decoder:
        refuse(config, "it is an encoder-decoder model, and only decoders are supported")
    if architectures and all(name.endswith(OTHER_HEADS) for name in architectures):
        refuse(config, f"it is a {architectures[0]}, which does not generate text")
    has_own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not has_own_code:
        refuse(config, "transformers has no text-generating decoder for it")


def _check_layers(skeleton: "PreTrainedModel") -> None:
    config, modules = skeleton.config, list(skeleton.modules())
    layer_types = getattr(config, "layer_types", None) or ()
    mixers = [module for module in modules if type(module).__name__ in MIXER_KINDS]
    known = PLAIN_LAYER_TYPES | (MIXER_LAYER_TYPES if mixers else set())
    if others := sorted(set(layer_types) - known):
        refuse(config, f"its {' and '.join(others)} layers are of a kind that is not supported")
    for module in modules:
        if module not in mixers and any(isinstance(child, nn.Conv1d) for child in module.children()):
            refuse(config, f"its {type(module).__name__} layers keep a kind of state that is not supported")
    causal = [module.is_causal for module in modules if isinstance(getattr(module, "is_causal", None), bool)]
    if causal and not any(causal):
        refuse(config, "it is an encoder, whose tokens see later ones, and only decoders are supported")
    if not skeleton._can_set_attn_implementation():
        refuse(config, "its layers don't use transformers' attention interface")
