"""Makes a published config small. Every key stays, and so do the head sizes, the RoPE and the layer kinds."""

from copy import deepcopy
from typing import Any

Config = dict[str, Any]

VOCABULARY = 512
HEADS = 4
WINDOW = 16
CEILINGS = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), VOCABULARY),
    **dict.fromkeys(("hidden_size", "intermediate_size", "moe_shared_expert_intermediate_size"), 256),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "moe_latent_size"), 128),
    "q_lora_rank": 128,
    # With RoPE's 64 this makes one whole block of FP8. transformers misreads a short last block.
    "kv_lora_rank": 64,
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 8),
    **dict.fromkeys(("num_experts_per_tok", "experts_per_token", "top_k_experts"), 3),
    **dict.fromkeys(("n_group", "mamba_num_heads", "linear_num_value_heads"), 4),
    **dict.fromkeys(("topk_group", "n_groups", "linear_num_key_heads"), 2),
    "num_global_key_value_heads": 1,
}
VISION_CEILINGS = {
    **dict.fromkeys(("depth", "num_hidden_layers", "num_global_layers"), 1),
    **dict.fromkeys(("num_heads", "num_attention_heads", "num_key_value_heads", "attention_heads"), 2),
    **dict.fromkeys(("hidden_size", "intermediate_size", "vision_output_dim"), 32),
    **dict.fromkeys(("head_dim", "global_head_dim"), 16),
}
BY_LAYER = ("layer_types", "layers_block_type", "hybrid_override_pattern")
VISION_LAYERS = ("deepstack_visual_indexes", "fullatt_block_indexes", "intermediate_layers_indices")


def shrink(published: Config) -> Config:
    config = deepcopy(published)
    text = config.get("text_config", config)
    heads, width = text.get("num_attention_heads"), text["hidden_size"]
    _lower(text, CEILINGS)
    if heads:
        text["num_attention_heads"] = HEADS
        if shared := text.get("num_key_value_heads"):
            text["num_key_value_heads"] = HEADS if shared == heads else min(shared, HEADS // 2)
        if "head_dim" not in text and "qk_rope_head_dim" not in text:
            text["hidden_size"] = HEADS * (width // heads)
    if WINDOW < (text.get("sliding_window") or 0) < text.get("max_position_embeddings", 131072):
        text["sliding_window"] = WINDOW
    _keep_first_layers(text)
    for section in config, text:
        _renumber_tokens(section)
    if vision := config.get("vision_config"):
        _lower(vision, VISION_CEILINGS | {"out_hidden_size": text["hidden_size"]})
        vision |= {key: [0] for key in VISION_LAYERS if vision.get(key)}
    return config


def _lower(config: Config, ceilings: dict[str, int]) -> None:
    config |= {key: min(config[key], most) for key, most in ceilings.items() if config.get(key)}


def _keep_first_layers(text: Config) -> None:
    """Cuts a model's config to the fewest layers that include each layer type, and at least two."""
    lists = [text[key] for key in BY_LAYER if text.get(key)]
    crossing = text.get("cross_attention_layers", [])[:1]
    has_gemma_3s_pattern = text["model_type"] == "gemma3_text"
    count = max(
        2,
        *(kinds.index(kind) + 1 for kinds in lists for kind in kinds),
        *(layer + 2 for layer in crossing),
        text.get("first_k_dense_replace", 0) + 1,
        text.get("sliding_window_pattern", 6) if has_gemma_3s_pattern else 0,
    )
    text |= {key: text[key][:count] for key in BY_LAYER if text.get(key)}
    if "num_hidden_layers" in text or not lists:
        text["num_hidden_layers"] = count
    if crossing:
        text["cross_attention_layers"] = crossing


def _renumber_tokens(config: Config) -> None:
    """Moves special tokens to the upper half of the small vocabulary, which the prompt doesn't use."""

    def moved(token: int) -> int:
        return token if token < VOCABULARY else VOCABULARY // 2 + token % (VOCABULARY // 2)

    for key, value in config.items():
        if key.endswith(("token_id", "token_index")) and value is not None:
            config[key] = list(map(moved, value)) if isinstance(value, list) else moved(value)
