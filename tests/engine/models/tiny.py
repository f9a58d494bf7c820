"""Tiny random-weight models, and ways to drive a runner without the scheduler."""

import random
from copy import deepcopy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from formwork.engine.loading import build_runner
from formwork.engine.options import EngineOptions
from tests.engine.models.caches import Caches
from tests.engine.weights.memory import MemoryCheckpoint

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
LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "head_dim": 16,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 24,
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
}
GENERIC_ONLY = {
    "gemma2": ("gemma2", {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, **MIXED_LAYERS}),
    "gpt2": ("gpt2", {}),
    "glm4_moe": ("glm4_moe", {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}),
    "deepseek_v3": ("deepseek_v3", LATENT_ATTENTION),
    "seed_oss": ("seed_oss", {}),
    "bamba": ("bamba", {"attn_layer_indices": [1], "mamba_n_heads": 6, "mamba_d_state": 16}),
    "stablelm": ("stablelm", {"hidden_size": 128}),
    "opt": ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 32}),
}
DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "head_dim": 64,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 7,
    "global_head_dim": 64,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "hidden_size_per_layer_input": 32,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 3.0,
}
GEMMA4_EXPERTS = {
    **MIXED_LAYERS,
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
    "use_bidirectional_attention": "vision",
}
GEMMA4_UNIFIED = {
    **MIXED_LAYERS,
    "global_head_dim": 64,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "final_logit_softcapping": 3.0,
}
SHORT_CONV = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
GRANITE_H = {
    **MULTIPLIERS,
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "num_local_experts": 4,
    "intermediate_size": 64,
    "shared_intermediate_size": 128,
    "mamba_n_heads": 6,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
}
NEMOTRON_H = {
    "num_hidden_layers": 5,
    "hybrid_override_pattern": "M*EM-",
    "mamba_num_heads": 4,
    "mamba_head_dim": 32,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 16,
    "n_routed_experts": 4,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 128,
}
PHI3 = {"hidden_size": 128, "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.75}}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
MINISTRAL_ROPE = YARN_ROPE | {"original_max_position_embeddings": 16, "factor": 16.0}
TEXT_MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 19}),
    "qwen2": ("qwen2", {"num_attention_heads": 7, "num_key_value_heads": 1, "rope_parameters": YARN_ROPE}),
    "qwen3": ("qwen3", {"head_dim": 128, "use_sliding_window": True, **MIXED_LAYERS}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "granite": ("granite", {**MULTIPLIERS, "attention_bias": True, "mlp_bias": True}),
    "granite4": ("granitemoehybrid", {**MULTIPLIERS, **DENSE_GRANITE}),
    **GENERIC_ONLY,
    "gemma3": ("gemma3_text", MIXED_LAYERS),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 2, **MIXED_LAYERS}),
    "mixtral": ("mixtral", {"num_local_experts": 2}),
    "phi3": ("phi3", PHI3),
    "granitemoe": ("granitemoe", {**MULTIPLIERS, "num_local_experts": 4, "intermediate_size": 64}),
    "qwen3_moe": ("qwen3_moe", EXPERTS),
    "qwen3_5": ("qwen3_5_text", DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe_text", {**DELTA_NET, **EXPERTS, "shared_expert_intermediate_size": 128}),
    "gemma4": ("gemma4_text", GEMMA4),
    "gemma4_moe": ("gemma4_text", GEMMA4_EXPERTS),
    "gemma4_unified": ("gemma4_unified_text", GEMMA4_UNIFIED),
    "lfm2": ("lfm2", {**SHORT_CONV, "head_dim": 32, "hidden_size": 128}),
    "lfm2_moe": ("lfm2_moe", {**SHORT_CONV, **EXPERTS, "num_dense_layers": 1, "hidden_size": 128}),
    "granite4_h": ("granitemoehybrid", GRANITE_H),
    "nemotron_h": ("nemotron_h", NEMOTRON_H),
}

IMAGE_TOKEN = VOCAB_SIZE - 1
"""The tiny models' image token. `random_tokens` never gives it, nor the two before it."""
TOWER = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
SQUARE_TOWER = TOWER | {"image_size": 32, "patch_size": 8}
QWEN_TOWER = TOWER | {"out_hidden_size": 96, "patch_size": 4, "num_position_embeddings": 16}
QWEN_VISION = {"vision_config": QWEN_TOWER, "video_token_id": IMAGE_TOKEN - 1}
GEMMA4_VISION = {
    "vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256},
    "video_token_id": IMAGE_TOKEN - 1,
    "audio_token_id": IMAGE_TOKEN - 2,
}
MULTIMODAL_MODELS = {
    # name: (model type, its settings, (the language model's type, its settings))
    "smolvlm": ("idefics3", {"vision_config": SQUARE_TOWER}, ("llama", {})),
    "ministral3": (
        "mistral3",
        {"vision_config": SQUARE_TOWER | {"model_type": "pixtral"}},
        ("ministral3", {"rope_parameters": MINISTRAL_ROPE | {"llama_4_scaling_beta": 0.5}}),
    ),
    "qwen3_vl": (
        "qwen3_vl",
        QWEN_VISION | {"vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0]}},
        ("qwen3_vl_text", {"rope_parameters": MROPE}),
    ),
    "qwen3_5_vl": ("qwen3_5", QWEN_VISION, TEXT_MODELS["qwen3_5"]),
    "gemma3_vl": (
        "gemma3",
        {"vision_config": SQUARE_TOWER | {"vision_use_head": False}, "mm_tokens_per_image": 16},
        TEXT_MODELS["gemma3"],
    ),
    "gemma4_vl": ("gemma4", GEMMA4_VISION, TEXT_MODELS["gemma4"]),
    "gemma4_moe_vl": ("gemma4", GEMMA4_VISION, TEXT_MODELS["gemma4_moe"]),
    "gemma4_unified_vl": (
        "gemma4_unified",
        GEMMA4_VISION | {"vision_config": {"patch_size": 4, "mm_embed_dim": 32, "output_proj_dims": 32}},
        TEXT_MODELS["gemma4_unified"],
    ),
}
FAMILIES = [*TEXT_MODELS, *MULTIMODAL_MODELS]


def tiny_config(name, **settings):
    """Builds a tiny model's config, for a name in `FAMILIES` or a model type.

    `settings` are those of the language model.
    """
    if name not in MULTIMODAL_MODELS:
        model_type, defaults = TEXT_MODELS.get(name, (name, {}))
        return AutoConfig.for_model(model_type, **deepcopy(SIZES | defaults | settings))
    model_type, outer, (text_type, defaults) = deepcopy(MULTIMODAL_MODELS[name])
    text = AutoConfig.for_model(text_type, **SIZES | defaults | settings)
    return AutoConfig.for_model(model_type, text_config=text, image_token_id=IMAGE_TOKEN, **outer)


def tiny_model(name, **settings):
    """Builds a tiny model, with the same random weights at every call, norms and biases included."""
    kind = AutoModelForImageTextToText if name in MULTIMODAL_MODELS else AutoModelForCausalLM
    model = kind.from_config(tiny_config(name, **settings), attn_implementation="eager")
    model.eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for key, weight in model.state_dict().items():
        is_gain = weight.ndim == 1 and key.endswith(("weight", "scale", "scalar"))
        # A slow decay and a strong convolution, so that a wrong state still shows many tokens later.
        mean = -3.0 if key.endswith("A_log") else float(is_gain)
        is_filter = weight.ndim == 3 and "conv" in key
        weight.normal_(mean, 0.3 if weight.ndim == 1 or is_filter else 0.1, generator=generator)
    return model


def runner_for(model, progress=lambda _: None, **options):
    return build_runner(
        MemoryCheckpoint(model),
        EngineOptions(**{"device": "cpu", "kv_cache_tokens": 1024} | options),
        progress,
    )


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(IMAGE_TOKEN - 2), k=count)


def reference_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0]


def run(runner, *segments):
    return runner.logits(runner.forward(segments), None).clone()


def run_alone(runner, tokens, **fields):
    return run(runner, Caches(runner).sequence(tokens, **fields).next())
