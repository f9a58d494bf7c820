"""Qwen3 and Qwen3-VL: a norm on each query and key, dense or with experts."""

from typing import Any

import torch
from torch import Tensor
from transformers import BatchFeature

from formwork.engine.families.spec.family import Family
from formwork.engine.families.spec.gguf import GgufFormat, Metadata, bias_config, decoder_config
from formwork.engine.families.spec.images import ImageLayout
from formwork.engine.families.spec.layers import attention, pre_norm_decoder
from formwork.engine.families.spec.parts import Attention, Decoder, Norm, Rope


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
    """A token for each square of merged patches, at its row and column."""

    def tokens(self, inputs: BatchFeature) -> list[int]:
        return [self.image_token] * self.rope_positions(inputs).shape[1]

    @property
    def rope_axes(self) -> tuple[int, ...]:
        """Time, height and width take turns, until the last two have had their sections."""
        sections = self.config.text_config.rope_parameters["mrope_section"]
        return tuple(index % 3 if index < 3 * sections[index % 3] else 0 for index in range(sum(sections)))

    def rope_positions(self, inputs: BatchFeature) -> Tensor:
        _, rows, columns = (inputs["image_grid_thw"][0] // self.processor.merge_size).tolist()
        return torch.cartesian_prod(torch.arange(1), torch.arange(rows), torch.arange(columns)).T


FAMILY = Family(
    "Qwen3",
    ("qwen3", "qwen3_moe"),
    _describe,
    tensor_parallel={},
    yarn_factor=4,
    # The config adds room for a prompt to the context that the model was trained on.
    trained_contexts={40_960: 32_768},
    gguf=dict.fromkeys(("qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"), GgufFormat(_gguf_config)),
    images={"qwen3_vl": MergedPatches, "qwen3_vl_moe": MergedPatches},
    text_only_twins={
        "qwen3_vl_text": {"model_type": "qwen3"},
        "qwen3_vl_moe_text": {"model_type": "qwen3_moe", "norm_topk_prob": True},
    },
)
