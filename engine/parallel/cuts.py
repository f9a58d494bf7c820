"""Slices weights into tensor-parallel shards, without dequantizing them where possible."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import gguf
import torch
from torch import Tensor

from formwork.engine.families import family_of
from formwork.engine.families.spec.parts import Moe, Projection, Recurrence
from formwork.engine.weights.quantized import (
    ConcatenatedMatrix,
    Float8Matrix,
    GgmlMatrix,
    IntegerMatrix,
    Matrix,
    concatenate,
)

if TYPE_CHECKING:
    from transformers import PreTrainedModel
from formwork.engine.weights.skeleton import holds_experts


@dataclass(frozen=True)
class Rank:
    number: int
    count: int

    def part(self, whole: int, own: int) -> slice:
        """Returns the slice of a weight's `whole` rows that a tensor-parallel rank holds: `own` of them.

        Ranks may share a KV head, and the last vocabularies overlap.
        """
        if whole % own:
            start = min(self.number * own, whole - own)
        else:
            start = self.number * (whole // own) // self.count * own
        return slice(start, start + own)


def joined_starts(model: "PreTrainedModel") -> dict[str, list[int]]:
    """Returns the first row of each projection in every weight that joins several, such as Q, K and V.

    A rank takes its part of each. Where gates alternate with their values, any run of rows holds both.
    """
    starts: dict[Any, set[int]] = defaultdict(set)
    read = family_of(model.config.model_type).describe
    for part in read(model.get_decoder()).parts if read else ():
        for field in (*part, *(part.shared or () if isinstance(part, Moe) else ())):
            if isinstance(field, Projection):
                starts[field.module].add(field.rows.start or 0)
        if isinstance(part, Recurrence):
            starts[part.inputs.module].update((part.inputs.rows.start or 0) + at for at in part.starts)
            starts[part.convolution].update(part.starts)
    joined = {}
    for name, weight in model.named_parameters():
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        if holds_experts(module) and attribute.startswith("gate_up_proj") and module.is_concatenated:
            joined[name] = [0, weight.shape[-1 if module.is_transposed else 1] // 2]
        elif len(starts[module]) > 1:
            joined[name] = sorted(starts[module])
    return joined


def take_rows(matrix: Matrix, runs: Sequence[slice]) -> Matrix:
    return concatenate([matrix[run] for run in runs])


def take_columns(matrix: Matrix, run: slice) -> Matrix:
    """Takes some columns of a matrix.

    It dequantizes only if the cut splits a block, or groups are reordered.
    """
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
