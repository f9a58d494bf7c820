"""A tiny model of each family that is read from GGUF."""

from copy import deepcopy

from tests.engine.weights.models import EXPERTS, QWEN_EXPERTS, language_model, multimodal_model

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 16}
MINISTRAL = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
}
GRANITE = {
    "head_dim": 16,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.25,
    "attention_multiplier": 0.5,
    "logits_scaling": 3.0,
}
GRANITE4 = GRANITE | {
    "shared_intermediate_size": 96,
    "mamba_n_heads": 2,
    "mamba_d_state": 16,
    "mamba_chunk_size": 8,
}
DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
QWEN35 = HYBRID | {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e5, "mrope_section": [2, 1, 1]},
}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 7,
    "global_head_dim": 64,
    "final_logit_softcapping": 30.0,
    "vocab_size_per_layer_input": 288,
}
PHI = {
    "head_dim": 16,
    "rope_parameters": LONGROPE,
    "original_max_position_embeddings": 64,
    "sliding_window": 9,
}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 96}
GEMMA3 = {
    "num_hidden_layers": 6,
    "sliding_window": 7,
    "query_pre_attn_scalar": 32,
    "rope_parameters": GEMMA3_ROPE,
}
GEMMA4_SMALL = {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_LARGE = {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
WITH_VISION = ("qwen3_vl", "qwen3_vl_moe")
FAMILIES = {
    "llama": ("llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": None, "tie_word_embeddings": True}),
    "ministral3": ("ministral3", {"rope_parameters": MINISTRAL}),
    "mixtral": ("mixtral", EXPERTS),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "qwen2": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen3_vl": ("qwen3_vl", MROPE),
    "qwen3_vl_moe": ("qwen3_vl_moe", MROPE | QWEN_EXPERTS),
    "qwen3_5": ("qwen3_5_text", QWEN35),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN35 | QWEN_EXPERTS | {"shared_expert_intermediate_size": 32}),
    "granite": ("granite", GRANITE),
    "granite_moe": ("granitemoe", GRANITE | EXPERTS),
    "granite4_h": ("granitemoehybrid", GRANITE4 | DENSE | HYBRID),
    "granite4_h_moe": ("granitemoehybrid", GRANITE4 | EXPERTS | HYBRID),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma4": ("gemma4_text", GEMMA4 | GEMMA4_SMALL),
    "gemma4_moe": ("gemma4_text", GEMMA4 | GEMMA4_EXPERTS | GEMMA4_LARGE),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32, "head_dim": 16}),
    "phi3": ("phi3", PHI),
    "gpt_oss": ("gpt_oss", EXPERTS | {"sliding_window": 7, "rope_parameters": YARN | {"truncate": False}}),
}
"""transformers' model type and settings for each family's tiny model."""


def family_model(family, **settings):
    model_type, defaults = FAMILIES[family]
    if family in WITH_VISION:
        return multimodal_model(model_type, deepcopy(defaults | settings), dict(QWEN_VISION))
    return language_model(model_type, **defaults | settings)
