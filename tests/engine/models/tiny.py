"""Tiny random-weight models, and ways to drive a runner without the scheduler."""

import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from formwork.engine.models.build import build_runner
from formwork.engine.options import EngineOptions
from formwork.engine.protocols import Segment

VOCAB_SIZE = 203
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 96,
    "intermediate_size": 416,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN_ROPE = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
MIXED_LAYERS = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
MULTIPLIERS = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.263,
    "attention_multiplier": 0.3,
    "logits_scaling": 3.0,
}
DENSE_GRANITE = {
    "layer_types": ["attention", "attention"],
    "num_local_experts": 0,
    "shared_intermediate_size": 416,
    "position_embedding_type": "rope",
    "mamba_n_heads": 4,
}
FUSED = {
    "llama": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 19}),
    "qwen2": ("qwen2", {"num_attention_heads": 7, "num_key_value_heads": 1, "rope_parameters": YARN_ROPE}),
    "qwen3": ("qwen3", {"head_dim": 128, "use_sliding_window": True, **MIXED_LAYERS}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "granite": ("granite", {**MULTIPLIERS, "attention_bias": True, "mlp_bias": True}),
    "granite4": ("granitemoehybrid", {**MULTIPLIERS, **DENSE_GRANITE}),
}
GENERIC_ONLY = {
    "gemma2": ("gemma2", {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, **MIXED_LAYERS}),
    "gemma3": ("gemma3_text", MIXED_LAYERS),
    "gpt2": ("gpt2", {}),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 2, **MIXED_LAYERS}),
    "mixtral": ("mixtral", {"num_local_experts": 2}),
    "stablelm": ("stablelm", {"hidden_size": 128}),
    "opt": ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 32}),
}


def tiny_model(name, **settings):
    """The same weights at every call. Norms and biases are random too, so that they can't be left out."""
    model_type, defaults = (FUSED | GENERIC_ONLY).get(name, (name, {}))
    config = AutoConfig.for_model(model_type, **SIZES | defaults | settings)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for key, weight in model.named_parameters():
        is_gain = weight.ndim == 1 and key.endswith("weight")
        weight.normal_(float(is_gain), 0.3 if weight.ndim == 1 else 0.1, generator=generator)
    return model


def runner_for(model, progress=lambda _: None, **options):
    return build_runner(model, EngineOptions(**{"kv_cache_tokens": 1024} | options), progress)


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=count)


def stock_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0]


def scattered_blocks(runner, *lengths):
    """A block table for each length, in no order, and with no block used twice."""
    free = random.Random(0).sample(range(runner.info.block_count), runner.info.block_count)
    return [[free.pop() for _ in range(-(-length // runner.info.block_size))] for length in lengths]


def segment(tokens, blocks, start=0, end=None):
    """A part of a sequence, with logits for every row."""
    part = tokens[start:end]
    return Segment(part, start, blocks, list(range(len(part))))


def run(runner, *segments):
    return runner.logits(runner.forward(segments), None).clone()


def run_alone(runner, tokens):
    return run(runner, segment(tokens, *scattered_blocks(runner, len(tokens))))
