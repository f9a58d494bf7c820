"""Which part of a weight a rank holds, and how it is taken without widening a quantized one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import gguf
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from formwork.engine.weights.quantized import (
    ConcatenatedMatrix,
    Float8Matrix,
    GgmlMatrix,
    IntegerMatrix,
    Matrix,
    concatenate,
)


@dataclass(frozen=True)
class Rank:
    number: int
    count: int

    def part(self, whole: int, own: int) -> slice:
        """Its `own` rows of `whole`. Ranks may hold the same KV head, and the last vocabularies overlap."""
        if whole % own:
            start = min(self.number * own, whole - own)
        else:
            start = self.number * (whole // own) // self.count * own
        return slice(start, start + own)


def joined_parts(name: str, outputs: int, config: PreTrainedConfig) -> Sequence[int]:
    """The sizes of the maps that lie end to end in one weight. A rank takes its part of each."""
    path = name.split(".")
    # gpt-oss interleaves its gate and up maps, so a run of rows holds both.
    if "input_linear" in path or ("gate_up_proj" in path and config.model_type != "gpt_oss"):
        return [outputs // 2] * 2
    if "qkv_proj" in path:
        keys = config.num_key_value_heads * config.head_dim
        return [outputs - 2 * keys, keys, keys]
    if "linear_attn" in path and ("in_proj_qkv" in path or "conv1d" in path):
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        return [keys, keys, outputs - 2 * keys]
    if "mixer" in path and ("in_proj" in path or "conv1d" in path):
        values, keys = config.mamba_num_heads * config.mamba_head_dim, config.n_groups * config.ssm_state_size
        return (
            [values, keys, keys] if "conv1d" in path else [values, values, keys, keys, config.mamba_num_heads]
        )
    return [outputs]


def take_rows(matrix: Matrix, runs: Sequence[slice]) -> Matrix:
    return concatenate([matrix[run] for run in runs])


def take_columns(matrix: Matrix, run: slice) -> Matrix:
    """Widened only where the cut falls inside ggml's blocks, or the groups are in activation order."""
    if isinstance(matrix, Tensor):
        return matrix[:, run].contiguous()
    if isinstance(matrix, ConcatenatedMatrix):
        return concatenate([take_columns(part, run) for part in matrix.parts])
    if isinstance(matrix, IntegerMatrix | Float8Matrix):
        # A cut inside a group leaves smaller groups, which repeat its scale.
        size = math.gcd(matrix.group_size, run.start, run.stop)
        groups = torch.arange(run.start, run.stop, size) // matrix.group_size
        values, scales = matrix.values[:, run].contiguous(), matrix.scales[:, groups]
        if isinstance(matrix, Float8Matrix):
            return replace(matrix, values=values, scales=scales, group_size=size)
        return replace(matrix, values=values, scales=scales, zeros=matrix.zeros[:, groups], group_size=size)
    if isinstance(matrix, GgmlMatrix):
        weights, size = gguf.GGML_QUANT_SIZES[matrix.type]
        if run.start % weights == run.stop % weights == 0:
            blocks = matrix.blocks[:, run.start // weights * size : run.stop // weights * size]
            return replace(matrix, blocks=blocks.contiguous())
    return take_columns(matrix.dequantize(), run)
