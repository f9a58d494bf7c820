"""Gemma 4: norms on both sides of each sublayer, shared KV, per-layer inputs, and experts beside the MLP."""

from typing import Any

import torch
from torch import Tensor
from transformers import BatchFeature, PreTrainedTokenizerBase

from formwork.engine.families.spec.family import Family
from formwork.engine.families.spec.gguf import SANDWICH_NAMES, GgufFormat, Metadata, sandwich_config
from formwork.engine.families.spec.images import ImageLayout
from formwork.engine.families.spec.layers import attention, gated_mlp, sandwich_decoder
from formwork.engine.families.spec.parts import (
    Activation,
    Attention,
    BranchNorms,
    Decoder,
    LayerInputGate,
    LayerInputs,
    Moe,
    Norm,
    Part,
    Projection,
    Rope,
    Router,
    Sublayer,
)
from formwork.engine.families.spec.projector import LanguageModel, ProjectorFormat, tower_sizes

GGUF_NAMES = SANDWICH_NAMES | {
    "layer_scalar": "layer_output_scale.weight",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}
IMAGE_TOKEN = "<|image|>"
PROJECTOR_NAMES = {
    r"patch_embedder\.input_proj": "v.patch_embd",
    r"position_embedding_table": "v.position_embd.weight",
    r"layers\.(\d+)\.self_attn\.([qkv])_proj(?:\.linear)?": r"v.blk.\1.attn_\2",
    r"layers\.(\d+)\.self_attn\.o_proj(?:\.linear)?": r"v.blk.\1.attn_out",
    r"layers\.(\d+)\.self_attn\.([qk])_norm": r"v.blk.\1.attn_\2_norm",
    r"layers\.(\d+)\.mlp\.(gate|up|down)_proj(?:\.linear)?": r"v.blk.\1.ffn_\2",
    r"layers\.(\d+)\.input_layernorm": r"v.blk.\1.ln1",
    r"layers\.(\d+)\.post_attention_layernorm": r"v.blk.\1.attn_post_norm",
    r"layers\.(\d+)\.pre_feedforward_layernorm": r"v.blk.\1.ln2",
    r"layers\.(\d+)\.post_feedforward_layernorm": r"v.blk.\1.ffn_post_norm",
    r"std_(bias|scale)": r"v.std_\1",
    r"embedding_projection": "mm.input_projection",
}


def describe(body: Any) -> Decoder:
    activation = body.config.hidden_activation
    decoder = sandwich_decoder(
        body,
        lambda layer: _attention(layer.self_attn, body.rotary_emb),
        lambda layer: _feed_forward(layer, activation),
    )
    inputs = _layer_inputs(body) if getattr(body, "hidden_size_per_layer_input", 0) else None
    layers = [list(sublayers) for sublayers in decoder.layers]
    for index, (layer, sublayers) in enumerate(zip(body.layers, layers, strict=True)):
        if inputs:
            gate, down = Projection(layer.per_layer_input_gate), Projection(layer.per_layer_projection)
            part = LayerInputGate(gate, down, Activation(activation), index)
            sublayers.append(Sublayer(part, None, Norm.of(layer.post_per_layer_input_norm)))
        sublayers[-1] = sublayers[-1]._replace(residual_scale=layer.layer_scalar)
    return decoder._replace(layers=layers, layer_inputs=inputs)


def _attention(module: Any, rotary: Any) -> Attention:
    rope, query_norm = Rope(rotary, module.layer_type), Norm.of(module.q_norm)
    if module.is_kv_shared_layer:
        return attention(module, rope, norms=[query_norm])
    value_norm = query_norm._replace(weight=torch.ones_like(query_norm.weight))
    return attention(module, rope, norms=[query_norm, Norm.of(module.k_norm), value_norm])


def _feed_forward(layer: Any, activation: str) -> Part:
    dense = gated_mlp(layer.mlp, activation)
    if not getattr(layer, "enable_moe_block", False):
        return dense
    module, experts_input = layer.router, Norm.of(layer.pre_feedforward_layernorm_2)
    norms = BranchNorms(
        router=experts_input._replace(weight=module.scale.float() * module.scalar_root_size),
        experts_input=experts_input,
        experts_output=Norm.of(layer.post_feedforward_layernorm_2),
        shared_output=Norm.of(layer.post_feedforward_layernorm_1),
    )
    router = Router(
        Projection(module.proj), layer.config.top_k_experts, expert_scales=module.per_expert_scale
    )
    return Moe(router, layer.experts, Activation(activation), dense, norms=norms)


def _layer_inputs(body: Any) -> LayerInputs:
    return LayerInputs(
        table=body.embed_tokens_per_layer,
        table_scale=body.embed_tokens_per_layer.scalar_embed_scale,
        projection=Projection(body.per_layer_model_projection),
        projection_scale=body.per_layer_model_projection_scale,
        norm=Norm.of(body.per_layer_projection_norm),
        scale=body.per_layer_input_scale,
        image_token=body.config.pad_token_id,
    )


def _gguf_config(metadata: Metadata) -> dict[str, Any]:
    config = sandwich_config(metadata)
    kinds = config["layer_types"]
    kv_heads = dict(zip(kinds, metadata.by_layer("attention.head_count_kv"), strict=True))
    # The file has a divisor for each frequency: 1 where it rotates, and a huge one where it doesn't.
    rotated = float((metadata.vector("rope_freqs.weight") == 1).double().mean())
    config["rope_parameters"]["full_attention"] |= {
        "rope_type": "proportional",
        "partial_rotary_factor": rotated,
    }
    if metadata.get("rope.dimension_count_swa") not in (None, metadata["attention.key_length_swa"]):
        raise ValueError("its rope.dimension_count_swa rotates only part of a head, which is not supported")
    first_full = f"blk.{kinds.index('full_attention')}"
    return config | {
        "model_type": "gemma4_text",
        "pad_token_id": metadata.get("tokenizer.ggml.padding_token_id", 0),
        "head_dim": metadata["attention.key_length_swa"],
        "global_head_dim": metadata["attention.key_length"],
        "num_key_value_heads": kv_heads.get("sliding_attention", kv_heads["full_attention"]),
        "num_global_key_value_heads": kv_heads["full_attention"],
        "attention_k_eq_v": metadata.has(f"{first_full}.attn_k.weight")
        and not metadata.has(f"{first_full}.attn_v.weight"),
        "num_kv_shared_layers": metadata.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": len(set(metadata.by_layer("feed_forward_length"))) > 1,
        "hidden_size_per_layer_input": metadata.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": bool(metadata.get("expert_count")),
        "num_experts": metadata.get("expert_count"),
        "top_k_experts": metadata.get("expert_used_count"),
        "moe_intermediate_size": metadata.get("expert_feed_forward_length"),
    }


class SoftTokens(ImageLayout):
    """Gemma 4's image layout: as many tokens as the image's shape allows.

    Larger models look ahead in them.
    """

    def __init__(self, config: Any, processor: Any, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(config, processor, tokenizer)
        if config.text_config.use_bidirectional_attention == "vision":
            self.bidirectional = "sliding"

    @property
    def whole_tokens(self) -> int:
        return self.processor.max_soft_tokens if self.bidirectional else 1

    def count_tokens(self, width: int, height: int) -> int:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        patch, pool = self.processor.patch_size, self.processor.pooling_kernel_size
        if self.processor.do_resize:
            most = self.processor.max_soft_tokens * pool**2
            height, width = get_aspect_ratio_preserving_size(height, width, patch, most, pool)
        return (height // patch) * (width // patch) // pool**2 + 2

    def tokens(self, inputs: BatchFeature) -> list[int]:
        count = int(inputs["num_soft_tokens_per_image"][0])
        return [self.config.boi_token_id, *[self.image_token] * count, self.config.eoi_token_id]


def multimodal_config(language: LanguageModel) -> dict[str, Any]:
    """The multimodal model's config, from what its GGUF language model says.

    No file says whether image tokens look ahead. They do in the models without per-layer inputs.
    """
    config, ids = language.config, language.token_ids
    text = {
        "hidden_size": config.hidden_size,
        "use_bidirectional_attention": None if config.hidden_size_per_layer_input else "vision",
    }
    return {
        "text_config": text,
        "image_token_id": ids[IMAGE_TOKEN],
        "boi_token_id": ids["<|image>"],
        "eoi_token_id": ids["<image|>"],
    }


def _projector_config(metadata: Metadata, language: LanguageModel) -> dict[str, Any]:
    (head_dim,) = metadata.shape("v.blk.0.attn_q_norm.weight")
    vision = tower_sizes(metadata) | {
        "num_hidden_layers": metadata["vision.block_count"],
        "num_attention_heads": metadata["vision.attention.head_count"],
        "num_key_value_heads": metadata.shape("v.blk.0.attn_k.weight")[0] // head_dim,
        "head_dim": head_dim,
        "rms_norm_eps": metadata["vision.attention.layer_norm_epsilon"],
        "position_embedding_size": metadata.shape("v.position_embd.weight")[1],
        "use_clipped_linears": metadata.has("v.blk.0.attn_q.input_max"),
        "standardize": metadata.has("v.std_bias"),
    }
    return multimodal_config(language) | {"model_type": "gemma4", "vision_config": vision}


def _processor(metadata: Metadata) -> Any:
    from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

    return Gemma4ImageProcessorPil(patch_size=metadata["vision.patch_size"])


def channels_last(weight: Tensor) -> Tensor:
    """Reorders a patch embedding's weights from llama.cpp's order, by colour, to transformers', by pixel."""
    return weight.unflatten(-1, (3, -1)).mT.flatten(-2)


def _restore_projector(name: str, weight: Tensor) -> Tensor:
    return channels_last(weight.flatten(1)) if name == "v.patch_embd.weight" else weight


FAMILY = Family(
    "Gemma 4",
    ("gemma4_text",),
    describe,
    tensor_parallel={},
    # The layers that share another's keys and values may still carry projections of their own.
    gguf={
        "gemma4": GgufFormat(
            _gguf_config, GGUF_NAMES, spare=("rope_freqs", "attn_k", "attn_v", "attn_k_norm")
        )
    },
    images={"gemma4": SoftTokens},
    projectors={
        "gemma4v": ProjectorFormat(
            ("gemma4",), IMAGE_TOKEN, _projector_config, _processor, PROJECTOR_NAMES, _restore_projector
        )
    },
)
