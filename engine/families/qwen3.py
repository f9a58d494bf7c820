"""Qwen3 and Qwen3-VL: a norm on each query and key, dense or with experts."""

from typing import Any

import torch
from torch import Tensor
from transformers import BatchFeature, PreTrainedConfig

from formwork.engine.families.spec.family import Family
from formwork.engine.families.spec.gguf import GgufFormat, Metadata, bias_config, decoder_config
from formwork.engine.families.spec.images import ImageLayout
from formwork.engine.families.spec.layers import attention, pre_norm_decoder
from formwork.engine.families.spec.parts import Attention, Decoder, Norm, Rope
from formwork.engine.families.spec.projector import (
    LanguageModel,
    ProjectorFormat,
    pixel_statistics,
    tower_sizes,
)

IMAGE_TOKEN = "<|image_pad|>"
IMAGE_TOKEN_RANGE = 64, 16_384
"""The fewest and the most tokens of an image in the released models."""
PROJECTOR_NAMES = {
    r"patch_embed\.proj": "v.patch_embd",
    r"pos_embed": "v.position_embd",
    r"blocks\.(\d+)\.norm(\d)": r"v.blk.\1.ln\2",
    r"blocks\.(\d+)\.attn\.qkv": r"v.blk.\1.attn_qkv",
    r"blocks\.(\d+)\.attn\.proj": r"v.blk.\1.attn_out",
    r"blocks\.(\d+)\.mlp\.linear_fc1": r"v.blk.\1.ffn_up",
    r"blocks\.(\d+)\.mlp\.linear_fc2": r"v.blk.\1.ffn_down",
    r"merger\.norm": "v.post_ln",
    r"merger\.linear_fc1": "mm.0",
    r"merger\.linear_fc2": "mm.2",
}


def _describe(body: Any) -> Decoder:
    def mixer(layer: Any) -> Attention:
        module = layer.self_attn
        norms = Norm.of(module.q_norm), Norm.of(module.k_norm)
        return attention(module, Rope(body.rotary_emb), norms=norms)

    return pre_norm_decoder(body, mixer)


def _gguf_config(metadata: Metadata) -> dict[str, Any]:
    config = decoder_config(metadata) | bias_config(metadata)
    if not metadata.get("expert_count"):
        return config | {"model_type": "qwen3"}
    return config | gguf_experts(metadata) | {"model_type": "qwen3_moe", "norm_topk_prob": True}


def gguf_experts(metadata: Metadata) -> dict[str, Any]:
    return {
        "num_experts": metadata["expert_count"],
        "num_experts_per_tok": metadata["expert_used_count"],
        "moe_intermediate_size": metadata["expert_feed_forward_length"],
    }


class MergedPatches(ImageLayout):
    """Qwen-VL's image layout: a token for each square of merged patches, at its row and column."""

    def tokens(self, inputs: BatchFeature) -> list[int]:
        return [self.image_token] * self.rope_positions(inputs).shape[1]

    def count_tokens(self, width: int, height: int) -> int:
        return self.processor.get_number_of_image_patches(height, width) // self.processor.merge_size**2

    @property
    def rope_axes(self) -> tuple[int, ...]:
        """Returns the M-RoPE axis of each frequency.

        Time, height and width take turns within their sections.
        """
        sections = self.config.text_config.rope_parameters["mrope_section"]
        return tuple(index % 3 if index < 3 * sections[index % 3] else 0 for index in range(sum(sections)))

    def rope_positions(self, inputs: BatchFeature) -> Tensor:
        _, rows, columns = (inputs["image_grid_thw"][0] // self.processor.merge_size).tolist()
        return torch.cartesian_prod(torch.arange(1), torch.arange(rows), torch.arange(columns)).T


def _projector_config(metadata: Metadata, language: LanguageModel) -> dict[str, Any]:
    """Builds Qwen3-VL's multimodal config from an `mmproj` file. Qwen3.5's has no deepstack features."""
    width, deepstack = language.config.hidden_size, metadata.get("vision.is_deepstack_layers", [])
    vision = tower_sizes(metadata) | {
        "depth": metadata["vision.block_count"],
        "num_heads": metadata["vision.attention.head_count"],
        "spatial_merge_size": metadata["vision.spatial_merge_size"],
        "num_position_embeddings": metadata.shape("v.position_embd.weight")[0],
        "deepstack_visual_indexes": [layer for layer, flag in enumerate(deepstack) if flag],
        "out_hidden_size": width,
    }
    rope = {"rope_type": "default", "mrope_section": language.metadata["rope.dimension_sections"][:3]}
    return {
        "model_type": "qwen3_vl",
        "vision_config": vision,
        "text_config": {"hidden_size": width, "num_hidden_layers": 1, "rope_parameters": rope},
        "image_token_id": language.token_ids[IMAGE_TOKEN],
    }


def _processor(metadata: Metadata) -> Any:
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    patch, merge = metadata["vision.patch_size"], metadata["vision.spatial_merge_size"]
    least, most = (tokens * (patch * merge) ** 2 for tokens in IMAGE_TOKEN_RANGE)
    size = {
        "shortest_edge": metadata.get("vision.image_min_pixels", least),
        "longest_edge": metadata.get("vision.image_max_pixels", most),
    }
    return Qwen2VLImageProcessorPil(
        size=size, patch_size=patch, merge_size=merge, **pixel_statistics(metadata)
    )


def _projector_names(config: PreTrainedConfig) -> dict[str, str]:
    """Maps the vision modules to GGUF names, which number deepstack mergers by the layer they read."""
    return PROJECTOR_NAMES | {
        rf"deepstack_merger_list\.{index}\.(?:linear_)?(norm|fc\d)": rf"v.deepstack.{layer}.\1"
        for index, layer in enumerate(config.vision_config.deepstack_visual_indexes)
    }


FAMILY = Family(
    "Qwen3",
    ("qwen3", "qwen3_moe"),
    _describe,
    implied={"use_qk_norm": True, "norm_topk_prob": True},
    tensor_parallel={},
    yarn_factor=4,
    # The config adds room for a prompt to the context that the model was trained on.
    trained_contexts={40_960: 32_768},
    gguf=dict.fromkeys(("qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"), GgufFormat(_gguf_config)),
    images={"qwen3_vl": MergedPatches, "qwen3_vl_moe": MergedPatches},
    projectors={
        "qwen3vl_merger": ProjectorFormat(
            ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"),
            IMAGE_TOKEN,
            _projector_config,
            _processor,
            _projector_names,
        )
    },
    text_only_twins={
        "qwen3_vl_text": {"model_type": "qwen3"},
        "qwen3_vl_moe_text": {"model_type": "qwen3_moe", "norm_topk_prob": True},
    },
)
