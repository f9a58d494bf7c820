"""transformers' models on the meta device: every name and shape, and no weights."""

from copy import deepcopy
from typing import TYPE_CHECKING

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    PreTrainedConfig,
)

from formwork.engine.families import TEXT_ONLY_TWINS

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def language_config(outer: PreTrainedConfig) -> PreTrainedConfig:
    """The config of the text-only causal LM inside a multimodal model, or else `outer` itself."""
    if outer.is_encoder_decoder or (text := outer.get_text_config()) is outer:
        return outer
    if twin := TEXT_ONLY_TWINS.get(text.model_type):
        rope = {key: value for key, value in text.rope_parameters.items() if not key.startswith("mrope")}
        text = AutoConfig.for_model(**{**text.to_dict(), **twin, "rope_parameters": rope})
    elif type(text) in MODEL_FOR_CAUSAL_LM_MAPPING:
        text = deepcopy(text)
    else:
        return outer
    text.name_or_path, text.dtype = outer.name_or_path, text.dtype or outer.dtype
    text.tie_word_embeddings = any(getattr(config, "tie_word_embeddings", False) for config in (outer, text))
    return text


def build_skeleton(
    config: PreTrainedConfig,
    dtype: torch.dtype = torch.float32,
    trust_remote_code: bool = False,
    multimodal: bool = False,
    **settings: str,
) -> "PreTrainedModel":
    """Builds transformers' model without weights, on its own copy of the config."""
    causal = not multimodal or type(config) not in AutoModelForMultimodalLM._model_mapping
    with torch.device("meta"):
        model = (AutoModelForCausalLM if causal else AutoModelForMultimodalLM).from_config(
            deepcopy(config), dtype=dtype, trust_remote_code=trust_remote_code, **settings
        )
    return model.eval().requires_grad_(False)


def decoder_prefix(outer: "PreTrainedModel") -> str:
    """Returns the prefix of the language model's parameter names inside a multimodal model."""
    decoder = outer.get_decoder()
    return next(f"{name}." for name, module in outer.named_modules() if module is decoder)


def holds_experts(module: nn.Module) -> bool:
    """Whether a module's weights are stacks of MoE experts, as transformers marks them."""
    return hasattr(module, "is_transposed")
