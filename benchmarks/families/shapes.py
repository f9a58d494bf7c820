"""GGUF files with random F16 weights in the shapes of released models. They have no tokenizer."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

Tensors = dict[str, tuple[int, int] | NDArray[np.float32]]
"""A model's tensors by name: a weight matrix as its shape (outputs, inputs), a small tensor as values."""
PATTERN_WEIGHTS = 1_000_003
"""The length of the random pattern that fills each weight matrix. Repeating it is quick to generate."""


class Shape(NamedTuple):
    architecture: str
    metadata: dict[str, Any]
    tensors: Tensors


def _qwen3_5() -> Shape:
    width, hidden, heads, dim = 1024, 3584, 16, 128
    tensors: Tensors = {"token_embd.weight": (248_320, width), "output_norm.weight": _ones(width)}
    for layer in range(24):
        mixer = {
            "attn_qkv.weight": (3 * heads * dim, width),
            "attn_gate.weight": (heads * dim, width),
            "ssm_alpha.weight": (heads, width),
            "ssm_beta.weight": (heads, width),
            "ssm_conv1d.weight": _ones(3 * heads * dim, 4) / 4,
            "ssm_dt.bias": _ones(heads),
            "ssm_a": _ones(heads) / -20,
            "ssm_norm.weight": _ones(dim),
            "ssm_out.weight": (width, heads * dim),
        }
        if layer % 4 == 3:
            mixer = _attention(width, 8, 2, 256) | {"attn_q.weight": (2 * 8 * 256, width)}
        tensors |= _layer(layer, width, hidden, mixer, "attn_norm", "post_attention_norm")
    metadata = _decoder(24, width, hidden, 8, 2, 256, context=262_144) | {
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": 4,
        "ssm.state_size": dim,
        "ssm.group_count": heads,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * dim,
    }
    return Shape("qwen35", metadata, tensors)


def _gemma4() -> Shape:
    width, layers, shared, inputs, vocab_size = 1536, 35, 20, 256, 262_144
    sliding = [layer % 5 != 4 for layer in range(layers)]
    hidden = [6144] * (layers - shared) + [12_288] * shared
    tensors: Tensors = {
        "token_embd.weight": (vocab_size, width),
        "output_norm.weight": _ones(width),
        "per_layer_token_embd.weight": (vocab_size, layers * inputs),
        "per_layer_model_proj.weight": (layers * inputs, width),
        "per_layer_proj_norm.weight": _ones(inputs),
        "rope_freqs.weight": np.concatenate([_ones(64), _ones(192) * 1e30]),
    }
    for layer in range(layers):
        parts = _attention(width, 8, 1, 256 if sliding[layer] else 512) | {
            "inp_gate.weight": (inputs, width),
            "proj.weight": (width, inputs),
            "layer_output_scale.weight": _ones(1),
        }
        if layer >= layers - shared:
            del parts["attn_k.weight"], parts["attn_v.weight"], parts["attn_k_norm.weight"]
        norms = ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm")
        tensors |= _layer(layer, width, hidden[layer], parts, *norms)
    metadata = _decoder(layers, width, hidden, 8, 1, 512, context=131_072) | {
        "attention.key_length_swa": 256,
        "attention.value_length_swa": 256,
        "rope.dimension_count_swa": 256,
        "rope.freq_base_swa": 1e4,
        "attention.sliding_window": 512,
        "attention.sliding_window_pattern": sliding,
        "attention.shared_kv_layers": shared,
        "embedding_length_per_layer_input": inputs,
        "final_logit_softcapping": 30.0,
    }
    return Shape("gemma4", metadata, tensors)


def _lfm2() -> Shape:
    width, hidden = 1024, 4608
    kv_heads = [8 if layer in (2, 5, 8, 10, 12, 14) else 0 for layer in range(16)]
    tensors: Tensors = {"token_embd.weight": (65_536, width), "token_embd_norm.weight": _ones(width)}
    convolution = {
        "shortconv.conv.weight": _ones(width, 3) / 3,
        "shortconv.in_proj.weight": (3 * width, width),
        "shortconv.out_proj.weight": (width, width),
    }
    for layer, heads in enumerate(kv_heads):
        mixer = _attention(width, 16, heads, 64) if heads else convolution
        tensors |= _layer(layer, width, hidden, mixer, "attn_norm", "ffn_norm")
    metadata = _decoder(16, width, hidden, 16, kv_heads, 64, context=128_000) | {"shortconv.l_cache": 3}
    return Shape("lfm2", metadata, tensors)


SHAPES: dict[str, Callable[[], Shape]] = {
    "Qwen3.5-0.8B": _qwen3_5,
    "Gemma-4-E2B": _gemma4,
    "LFM2-350M": _lfm2,
}


def write_gguf(shape: Shape, path: Path) -> None:
    draft = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(draft, shape.architecture)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(shape.tensors["token_embd.weight"][0])
    for key, value in shape.metadata.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{shape.architecture}.{key}", value, kind)
    largest = max(math.prod(tensor) for tensor in shape.tensors.values() if isinstance(tensor, tuple))
    pattern = np.random.default_rng(0).normal(0, 0.02, PATTERN_WEIGHTS).astype(np.float16)
    weights = np.tile(pattern, -(-largest // PATTERN_WEIGHTS))
    for name, tensor in shape.tensors.items():
        writer.add_tensor(
            name, weights[: math.prod(tensor)].reshape(tensor) if isinstance(tensor, tuple) else tensor
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    draft.replace(path)


def _ones(*shape: int) -> NDArray[np.float32]:
    return np.ones(shape, np.float32)


def _attention(width: int, heads: int, kv_heads: int, dim: int) -> dict[str, Any]:
    return {
        "attn_q.weight": (heads * dim, width),
        "attn_k.weight": (kv_heads * dim, width),
        "attn_v.weight": (kv_heads * dim, width),
        "attn_output.weight": (width, heads * dim),
        "attn_q_norm.weight": _ones(dim),
        "attn_k_norm.weight": _ones(dim),
    }


def _layer(index: int, width: int, hidden: int, parts: dict[str, Any], *norms: str) -> Tensors:
    mlp = {
        "ffn_gate.weight": (hidden, width),
        "ffn_up.weight": (hidden, width),
        "ffn_down.weight": (width, hidden),
    }
    parts = parts | mlp | {f"{norm}.weight": _ones(width) for norm in norms}
    return {f"blk.{index}.{name}": tensor for name, tensor in parts.items()}


def _decoder(
    layers: int,
    width: int,
    hidden: int | list[int],
    heads: int,
    kv_heads: int | list[int],
    dim: int,
    context: int,
) -> dict[str, Any]:
    return {
        "block_count": layers,
        "context_length": context,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": dim,
        "attention.value_length": dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": dim,
        "rope.freq_base": 1e6,
    }
