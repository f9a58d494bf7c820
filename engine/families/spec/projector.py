"""How a vision tower is stored in the GGUF file that goes beside a language model: llama.cpp's `mmproj`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedConfig

from formwork.engine.families.spec.gguf import Metadata

SIGLIP_NAMES = {
    r"embeddings\.patch_embedding": "v.patch_embd",
    r"embeddings\.position_embedding": "v.position_embd",
    r"layers\.(\d+)\.self_attn\.(q|k|v|out)_proj": r"v.blk.\1.attn_\2",
    r"layers\.(\d+)\.layer_norm(\d)": r"v.blk.\1.ln\2",
    r"layers\.(\d+)\.mlp\.fc1": r"v.blk.\1.ffn_up",
    r"layers\.(\d+)\.mlp\.fc2": r"v.blk.\1.ffn_down",
    r"post_layernorm": "v.post_ln",
}


class LanguageModel(NamedTuple):
    """A GGUF language model's config, metadata and token ids, for reading its vision file (`mmproj`)."""

    config: PreTrainedConfig
    metadata: Metadata
    token_ids: Mapping[str, int]


@dataclass(frozen=True)
class ProjectorFormat:
    """The rules for reading GGUF vision files of one `clip.projector_type` as a transformers model."""

    architectures: tuple[str, ...]
    """The GGUF architectures of the language models that this vision tower may go with."""
    marker: str
    """A token that a GGUF language model's vocabulary has only if the model can take images."""
    config: Callable[[Metadata, LanguageModel], dict[str, Any]]
    """A function that builds a multimodal config's keywords from a GGUF vision file.

    Its `text_config` needs only what images use.
    """
    processor: Callable[[Metadata], Any]
    """Builds an image processor from an `mmproj` file's keys, with the released models' defaults."""
    names: Mapping[str, str] | Callable[[PreTrainedConfig], Mapping[str, str]]
    """GGUF's name for each module or bare parameter, by a pattern for the end of transformers' name."""
    restore: Callable[[str, Tensor], Tensor] = lambda name, weight: weight
    """Undoes what llama.cpp's converter did to a vision tower's tensor, given GGUF's name for it."""
    spare_keys: tuple[str, ...] = ()
    """Prefixes of the `mmproj` file's keys that may go unread without harm."""


def tower_sizes(metadata: Metadata) -> dict[str, Any]:
    return {
        "hidden_size": metadata["vision.embedding_length"],
        "intermediate_size": metadata.shape("v.blk.0.ffn_up.weight")[0],
        "patch_size": metadata["vision.patch_size"],
    }


def siglip_config(metadata: Metadata) -> dict[str, Any]:
    return tower_sizes(metadata) | {
        "image_size": metadata["vision.image_size"],
        "num_hidden_layers": metadata["vision.block_count"],
        "num_attention_heads": metadata["vision.attention.head_count"],
        "layer_norm_eps": metadata["vision.attention.layer_norm_epsilon"],
    }


def pixel_statistics(metadata: Metadata) -> dict[str, Any]:
    return {"image_mean": metadata["vision.image_mean"], "image_std": metadata["vision.image_std"]}
