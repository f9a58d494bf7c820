"""Finds each of transformers' parameters among a GGUF file's tensors."""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor
from transformers import PreTrainedConfig

from formwork.engine.families.spec.gguf import NAMES, GgufFormat
from formwork.engine.weights import ggml
from formwork.engine.weights.files import Unreadable
from formwork.engine.weights.gguf.header import GgufTensor
from formwork.engine.weights.lazy import Experts, Reader
from formwork.engine.weights.quantized import Matrix, PermutedMatrix, concatenate, dense, dequantize

JOINED = [
    ("attn_qkv", ("attn_q", "attn_k", "attn_v")),
    ("attn_qkv_gate", ("attn_qkv", "attn_gate")),
    ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha")),
    ("ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps")),
    ("ffn_gate_up_shexp", ("ffn_gate_shexp", "ffn_up_shexp")),
    # A shared expert with no others beside it is stored as a plain feed-forward part.
    ("ffn_gate_up_shexp", ("ffn_gate", "ffn_up")),
    ("ffn_down_shexp", ("ffn_down",)),
]
"""The GGUF tensors that are concatenations of others, such as QKV. A file may have either form."""
PARAMETER = re.compile(r"(?:model\.)?(?:layers\.(\d+)\.)?(.+?)(\.weight|\.bias)?")
TENSOR = re.compile(r"(?:blk\.(\d+)\.)?([^.]*)(.*)")


class Source(NamedTuple):
    """Where a parameter is stored in a GGUF file: in some rows of the concatenation of these tensors."""

    tensors: list[GgufTensor]
    rows: slice
    holds_experts: bool


def find_weights(
    tensors: dict[str, GgufTensor],
    layout: GgufFormat,
    config: PreTrainedConfig,
    shapes: dict[str, tuple[int, ...]],
) -> dict[str, Reader | Experts]:
    weights: dict[str, Reader | Experts] = {}
    for name, source in _match(tensors, layout, config, shapes).items():
        restore = partial(_restore, layout, config, name)
        if source.holds_experts:
            weights[name] = Experts(shapes[name][0], partial(_read_expert, source.tensors, restore))
        else:
            weights[name] = partial(_read, source.tensors, source.rows, shapes[name], restore)
    return weights


def quantized_bits(
    tensors: dict[str, GgufTensor],
    layout: GgufFormat,
    config: PreTrainedConfig,
    shapes: dict[str, tuple[int, ...]],
) -> dict[str, float]:
    """Returns the bits for each weight of the GGUF matrices that can stay quantized, from the header."""
    return {
        name: 8 * sum(each.data.size for each in source.tensors) / sum(each.count for each in source.tensors)
        for name, source in _match(tensors, layout, config, shapes).items()
        if all(each.type in ggml.READERS for each in source.tensors)
    }


def _match(
    tensors: dict[str, GgufTensor],
    layout: GgufFormat,
    config: PreTrainedConfig,
    shapes: dict[str, tuple[int, ...]],
) -> dict[str, Source]:
    """Finds each parameter's GGUF tensors, and refuses a file with one left over, such as a scale."""
    names = {name: _gguf_name(name, {**NAMES, **layout.names}) for name in shapes}
    rows = {names[name]: shape[0] for name, shape in shapes.items()}
    unused = dict(tensors)
    found = {}
    for name, shape in shapes.items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        sources, part = _sources(names[name], tensors, rows)
        for source in sources:
            unused.pop(source, None)
        stored, holds_experts = [tensors[source] for source in sources], "_exps.weight" in names[name]
        if holds_experts and any(tensor.data.shape[:-2] != shape[:1] for tensor in stored):
            raise Unreadable(f"its tensor {sources[0]} doesn't hold {shape[0]} experts")
        found[name] = Source(stored, part, holds_experts)
    for name in unused:
        layer, stem, _ = _split(TENSOR, name)
        if stem not in layout.spare and int(layer or 0) < config.num_hidden_layers:
            raise Unreadable(f"its tensor {name} has no place in a {config.model_type} model")
    return found


def _gguf_name(parameter: str, names: dict[str, str]) -> str:
    layer, module, suffix = _split(PARAMETER, parameter)
    return (f"blk.{layer}." if layer else "") + names[module] + (suffix or "")


def _sources(name: str, tensors: dict[str, GgufTensor], rows: dict[str, int]) -> tuple[list[str], slice]:
    """Returns the GGUF tensors to concatenate for a parameter, and the rows to take of the result."""
    if name in tensors:
        return [name], slice(None)
    stem = _split(TENSOR, name)[1]
    for whole, stems in JOINED:
        parts = [name.replace(stem, part) for part in stems]
        if stem == whole and all(part in tensors for part in parts):
            return parts, slice(None)
        if stem in stems and (joined := name.replace(stem, whole)) in tensors:
            start = sum(rows[part] for part in parts[: stems.index(stem)])
            return [joined], slice(start, start + rows[name])
    raise Unreadable(f"it lacks the tensor {name}")


def _read(
    stored: list[GgufTensor], part: slice, shape: tuple[int, ...], restore: Callable[[Matrix], Matrix]
) -> Matrix:
    weight = concatenate([read() for read in stored])[part]
    # The converter drops and adds dimensions of size one, and folds some vectors.
    if len(weight.shape) != len(shape) and math.prod(weight.shape) == math.prod(shape):
        weight = dense(weight).reshape(shape)
    return restore(weight)


def _read_expert(stored: list[GgufTensor], restore: Callable[[Matrix], Matrix], expert: int) -> Matrix:
    return restore(concatenate([tensor.expert(expert) for tensor in stored]))


def _restore(layout: GgufFormat, config: PreTrainedConfig, name: str, weight: Matrix) -> Matrix:
    values, rows, columns = layout.restore(config, name, weight.shape[0])
    if values:
        weight = values(dequantize(weight))
    if rows is not None:
        weight = weight[rows]
    if columns is None:
        return weight
    return weight[:, columns] if isinstance(weight, Tensor) else PermutedMatrix(weight, columns.argsort())


def _split(pattern: re.Pattern, name: str) -> tuple:
    match = pattern.fullmatch(name)
    assert match
    return match.groups()
