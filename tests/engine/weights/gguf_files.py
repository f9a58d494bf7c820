"""Writes a transformers model as GGUF, in llama.cpp's conventions. The names come from the gguf package."""

import re
from functools import cache

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.engine.weights.families import FAMILIES
from tests.engine.weights.models import SIZES, language_model

PAIRS_ROTARY_ROWS = ("llama", "mistral3", "smollm3", "granite", "granitemoe", "granitehybrid")
NAMED_BY_HAND = {
    r"\.dt_bias": "ssm_dt.bias",
    r"\.self_attn\.sinks": "attn_sinks.weight",
    r"\.layer_scalar": "layer_output_scale.weight",
    r"\.router\.scale": "ffn_gate_inp.scale",
    r"\.router\.per_expert_scale": "ffn_down_exps.scale",
    r"\.block_sparse_moe\.router\.weight": "ffn_gate_inp.weight",
    r"experts\.down_proj": "ffn_down_exps.weight",
    r"experts\.down_proj_bias": "ffn_down_exps.bias",
}
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
WORDS = ["hi", "Ġhi", "12", "<think>"]
VOCABULARY = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "smollm",
    "tokenizer.ggml.tokens": [*SPECIAL, *bytes_to_unicode().values(), *WORDS, "[PAD263]", "[PAD264]"],
    "tokenizer.ggml.token_type": [3] * 3 + [1] * 259 + [4, 5, 5],
    "tokenizer.ggml.merges": ["h i", "Ġ hi", "1 2"],
    "tokenizer.ggml.bos_token_id": 1,
    "tokenizer.ggml.eos_token_id": 2,
    "tokenizer.chat_template": "{% for m in messages %}{{ bos_token + m.content + eos_token }}{% endfor %}",
}


def converted(family):
    """A tiny model of the family, and the architecture, metadata and tensors of its GGUF file."""
    model_type, settings, architecture, stated = FAMILIES[family]
    model, sizes = language_model(model_type, **settings), SIZES | settings
    metadata = {
        "block_count": sizes["num_hidden_layers"],
        "context_length": sizes["max_position_embeddings"],
        "embedding_length": sizes["hidden_size"],
        "feed_forward_length": sizes["intermediate_size"],
        "attention.head_count": sizes["num_attention_heads"],
        "attention.head_count_kv": sizes["num_key_value_heads"],
        "attention.key_length": sizes["head_dim"],
        "attention.layer_norm_rms_epsilon": getattr(model.config, "rms_norm_eps", 1e-5),
        **stated,
    }
    tensors = {key: metadata.pop(key) for key in stated if key.endswith(".weight")}
    for name, weight in model.state_dict().items():
        if name != "lm_head.weight" or not model.config.tie_word_embeddings:
            tensors |= _named(architecture, model.config, name, _altered(architecture, sizes, name, weight))
    return model, architecture, {f"{architecture}.{key}": value for key, value in metadata.items()}, tensors


def write_gguf(path, architecture, metadata, tensors, matrix_type=Type.F32, **settings):
    """A tensor may also be a pair of raw blocks and their type."""
    writer = gguf.GGUFWriter(path, architecture, **settings)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if not isinstance(tensor, tuple):
            is_matrix = (
                tensor.ndim > 1 and tensor.shape[-1] % 32 == 0 and not re.search("bias|norm|_inp", name)
            )
            kind = matrix_type if is_matrix else Type.F32
            tensor = gguf.quantize(tensor.contiguous().numpy(), kind), kind
        writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _altered(architecture, sizes, name, weight):
    if architecture in PAIRS_ROTARY_ROWS and re.search(r"\.[qk]_proj\.", name):
        weight = weight.unflatten(0, (-1, 2, sizes["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)
    if architecture.startswith(("gemma3", "qwen35")) and re.search(r"(?<!linear_attn\.)norm\.weight", name):
        weight = weight + 1
    if ".linear_attn." in name and ".norm." not in name:
        dim, keys, heads = (
            int("out_proj" in name),
            sizes["linear_num_key_heads"],
            sizes["linear_num_value_heads"],
        )
        count = min(weight.shape[dim], heads * sizes["linear_value_head_dim"])
        rest, values = weight.split([weight.shape[dim] - count, count], dim)
        values = (
            values.unflatten(dim, (keys, heads // keys, -1)).transpose(dim, dim + 1).flatten(dim, dim + 2)
        )
        weight = torch.cat([rest, values], dim)
    if name.endswith("A_log"):
        weight = -weight.exp()
    if re.search(r"mamba\.(A_log|D)$", name):
        return weight[:, None]
    if architecture == "gpt-oss" and name.endswith("_proj"):
        return weight.mT
    return weight.squeeze() if weight.ndim > 1 else weight


def _named(architecture, config, name, weight):
    layer = "blk." + "".join(re.findall(r"\.(\d+)\.", name))
    if "experts.gate_up_proj" in name and architecture != "gemma4":
        gate, up = (weight[:, ::2], weight[:, 1::2]) if architecture == "gpt-oss" else weight.chunk(2, 1)
        ending = "exps.bias" if name.endswith("bias") else "exps.weight"
        return {f"{layer}.ffn_gate_{ending}": gate, f"{layer}.ffn_up_{ending}": up}
    if "shared_mlp" in name:
        parts = ["gate", "up"] if "input" in name else ["down"]
        names = [f"{layer}.ffn_{part}{'_shexp' if config.num_local_experts else ''}.weight" for part in parts]
        return dict(zip(names, weight.chunk(len(parts)), strict=True))
    if "experts.gate_up_proj" in name:
        return {f"{layer}.ffn_gate_up_exps.weight": weight}
    for pattern, ending in NAMED_BY_HAND.items():
        if re.search(f"{pattern}$", name):
            return {f"{layer}.{ending}": weight}
    return {_name_map(architecture).get_name(name, (".weight", ".bias")): weight}


@cache
def _name_map(architecture):
    (member,) = (member for member, known in gguf.MODEL_ARCH_NAMES.items() if known == architecture)
    return gguf.get_tensor_name_map(member, 6)
