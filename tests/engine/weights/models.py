"""Tiny models with random weights."""

from copy import deepcopy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from formwork.engine.options import EngineOptions
from formwork.engine.weights.checkpoint import open_checkpoint

SIZES = {
    "vocab_size": 288,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
TOKENS = torch.randint(SIZES["vocab_size"], (1, 24), generator=torch.Generator().manual_seed(0))


def randomized(model):
    """Randomizes a model's norms, biases and buffers too, so that a test notices any left out."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.state_dict().items():
        is_gain = weight.ndim == 1 and name.endswith(("weight", "scale", "scalar"))
        weight.normal_(float(is_gain), 0.3 if weight.ndim == 1 else 0.1, generator=generator)
    return model.eval().requires_grad_(False)


def language_model(model_type, **settings):
    settings = deepcopy(settings)
    return randomized(AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES | settings)))


def multimodal_model(model_type, text, vision, **settings):
    config = AutoConfig.for_model(model_type, text_config=SIZES | text, vision_config=vision, **settings)
    return randomized(AutoModelForImageTextToText.from_config(config))


def logits(model):
    with torch.no_grad():
        return model(input_ids=TOKENS, use_cache=False).logits[0]


def opened(path):
    return open_checkpoint(EngineOptions(model=str(path)))
