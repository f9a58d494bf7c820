"""GGUF files of tiny models, as llama.cpp's converter writes them, and a way to write changed copies.

The converter is installed and run at the first use, so tests that call `converted` are marked slow.
"""

import json
import re
import tempfile
from functools import cache, partial
from pathlib import Path

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.engine.weights.families import FAMILIES, LLAMA3, family_model
from tests.engine.weights.models import SIZES
from tests.producers.running import finished, run_producer


def _llama_3(head_dim, factor):
    rope = LLAMA3 | {"rope_theta": 5e5, "factor": factor, "original_max_position_embeddings": 8192}
    return "llama", {"head_dim": head_dim, "max_position_embeddings": 131072, "rope_parameters": rope}, {}


CASES = {
    **{family: (family, {}, {}) for family in FAMILIES},
    **{
        f"{family} in Q8_0": (family, {}, {"file_type": "MOSTLY_Q8_0"}) for family in ("llama", "qwen3_5_moe")
    },
    **{
        f"{family} joined": (family, {}, {"fuse_qkv": True, "fuse_gate_up_exps": True})
        for family in ("llama", "qwen3_5_moe")
    },
    "split": ("mistral", {}, {"split_max_tensors": 8}),
    "llama 3.1": _llama_3(128, 8.0),
    "llama 3.2": _llama_3(64, 32.0),
}
"""The GGUF test cases: each a family, its model's other settings, and the converter's."""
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


def converted_file(case):
    """The tiny model, and the path of its file or of the first part."""
    scratch, models = _convert_all()
    return models[case], min(finished(Path(scratch.name, f"{case} converted")).glob("*.gguf"))


def converted(case):
    """The tiny model, and the architecture, metadata and tensors of its file, for `write_gguf`."""
    model, path = converted_file(case)
    reader = gguf.GGUFReader(path)
    values = {key: field.contents() for key, field in reader.fields.items()}
    architecture = values["general.architecture"]
    metadata = {key: value for key, value in values.items() if key.startswith(f"{architecture}.")}
    tensors = {
        each.name: torch.tensor(gguf.dequantize(each.data, each.tensor_type)) for each in reader.tensors
    }
    return model, architecture, metadata, tensors


def random_llama(width=64):
    """The architecture, metadata and tensors of a file with one layer, for tests that need no converter."""
    metadata = {
        "llama.block_count": 1,
        "llama.context_length": 256,
        "llama.embedding_length": width,
        "llama.feed_forward_length": width,
        "llama.attention.head_count": width // 32,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
    }
    random = partial(torch.normal, 0, 0.1, generator=torch.Generator().manual_seed(0))
    matrices = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"
    tensors = {f"blk.0.{name}.weight": random((width, width)) for name in matrices}
    tensors |= {f"{name}_norm.weight": 1 + random((width,)) for name in ("blk.0.attn", "blk.0.ffn", "output")}
    return "llama", metadata, tensors | {"token_embd.weight": random((SIZES["vocab_size"], width))}


def write_gguf(path, architecture, metadata, tensors, matrix_type=Type.F32, **settings):
    """Writes a GGUF file. A tensor may also be a pair of raw blocks and their type."""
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


@cache
def _convert_all():
    """Converts all tiny models to GGUF, in a folder that lasts until the process ends."""
    scratch, models, jobs = tempfile.TemporaryDirectory(), {}, []
    for case, (family, changes, settings) in CASES.items():
        source, models[case] = Path(scratch.name, case), family_model(family, **changes)
        models[case].save_pretrained(source)
        tokenizer = {"model": {"vocab": [""] * SIZES["vocab_size"]}, "added_tokens": []}
        (source / "tokenizer.json").write_text(json.dumps(tokenizer))
        if family.startswith("granite4"):
            # The converter knows the layer's type only by its name in the released configs.
            config = source / "config.json"
            config.write_text(config.read_text().replace('"full_attention"', '"attention"'))
        if family == "qwen3_vl_moe":
            # The converter expects the experts as they were released: [experts, inputs, outputs].
            stored = load_file(file := source / "model.safetensors")
            save_file(
                {
                    name: each.mT.contiguous() if ".experts." in name else each
                    for name, each in stored.items()
                },
                file,
            )
        jobs.append({"source": source, "output": f"{source} converted", "tokens": [], "settings": settings})
    run_producer("llama_cpp", jobs)
    return scratch, models
