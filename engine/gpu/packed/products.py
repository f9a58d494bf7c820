"""Launches the kernels that read a `PackedMatrix`."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from formwork.engine.gpu.packed import kernels
from formwork.engine.gpu.packed.matrix import STEP, PackedMatrix

WIDENED_TOKENS = 512
"""For more tokens, one widened copy of the matrix costs less than widening it for each tile of them."""
_ROWS = 64
_SPLIT_TOKENS = 64
_LEAST_SPLIT_STEPS = 4
_PROGRAMS = 512
"""About as many as keep a large card's memory busy."""


class Grouping(NamedTuple):
    """A pass's choices of experts, by expert. Choice `token * top_k + rank` is that token's of that rank."""

    order: Tensor
    tiles: Tensor
    """Shape (tiles, 3): an expert, and where some of its choices start and end in `order`."""
    tile_tokens: int


def widen(matrix: PackedMatrix, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
    count = len(matrix if rows is None else rows)
    output = matrix.codes.new_empty((count, matrix.inputs), dtype=dtype)
    arguments, constants = _arguments(matrix)
    kernels.widen_rows[cdiv(count, 32), arguments[3]](*arguments, rows, count, output, ROWS=32, **constants)
    return output if matrix.order is None else output.index_select(1, matrix.order.argsort())


def multiply(
    states: Tensor, matrix: PackedMatrix, bias: Tensor | None = None, output: Tensor | None = None
) -> Tensor:
    """`states @ matrix.T + bias`. `output` may be some columns of a wider tensor."""
    count, outputs = len(states), len(matrix)
    if output is None:
        output = states.new_empty(count, outputs)
    if count > WIDENED_TOKENS:
        return multiply_plain(states, widen(matrix, states.dtype), bias, output)
    states = _in_order(states, matrix)
    arguments, constants = _arguments(matrix)
    tokens, row_tiles = tile_tokens(count, most=128), cdiv(outputs, _ROWS)
    splits = min(_PROGRAMS // row_tiles, arguments[3] // _LEAST_SPLIT_STEPS)
    partial = arrivals = None
    if count <= _SPLIT_TOKENS and splits > 1:
        partial = states.new_empty((splits, count, outputs), dtype=torch.float32)
        arrivals = _arrivals(states.device)
    kernels.multiply[cdiv(count, tokens), row_tiles, 1 if partial is None else splits](
        *arguments,
        outputs,
        bias,
        states,
        states.stride(0),
        count,
        output,
        output.stride(0),
        partial,
        arrivals,
        **constants,
        **_tuning(tokens, states.dtype),
    )
    return output


def multiply_plain(states: Tensor, weight: Tensor, bias: Tensor | None, output: Tensor) -> Tensor:
    if bias is None:
        return torch.mm(states, weight.T, out=output)
    return torch.addmm(bias, states, weight.T, out=output)


def multiply_experts(
    states: Tensor,
    stack: PackedMatrix,
    experts: int,
    bias: Tensor | None,
    grouping: Grouping,
    factors: Tensor | None = None,
) -> Tensor:
    """A row for each choice, times its factor. `states` has a row for each token, or for each choice."""
    states, outputs = _in_order(states, stack), len(stack) // experts
    output = states.new_empty(len(grouping.order), outputs)
    arguments, constants = _arguments(stack)
    kernels.multiply_experts[len(grouping.tiles), cdiv(outputs, _ROWS)](
        *arguments,
        outputs,
        bias,
        states,
        states.stride(0),
        grouping.tiles,
        grouping.order,
        factors,
        output,
        FAN_OUT=len(output) // len(states),
        **constants,
        **_tuning(grouping.tile_tokens, states.dtype),
    )
    return output


def tile_tokens(count: int, most: int) -> int:
    return min(most, max(16, next_power_of_2(count)))


def _arguments(matrix: PackedMatrix) -> tuple[tuple[Any, ...], dict[str, Any]]:
    kind, bits, group = matrix.format
    step = STEP // 2 if kind == "plain" else STEP  # Its tiles would fill the shared memory.
    steps = cdiv(matrix.inputs, STEP) * (STEP // step)
    constants = {"KIND": kind, "BITS": bits, "GROUP": group, "STEP": step}
    return (matrix.codes, matrix.scales, matrix.minimums, steps, matrix.inputs), constants


def _tuning(tokens: int, dtype: torch.dtype) -> dict[str, int]:
    """As many steps in flight as fit the 99 KiB of shared memory of the smaller cards."""
    stages = 1 if dtype == torch.float32 else {128: 2, 64: 3}.get(tokens, 4)
    return {"ROWS": _ROWS, "TOKENS": tokens, "num_warps": 8 if tokens == 128 else 4, "num_stages": stages}


def _in_order(states: Tensor, matrix: PackedMatrix) -> Tensor:
    if matrix.order is not None:
        return states.index_select(1, matrix.order)
    return states if states.stride(1) == 1 else states.contiguous()


@cache
def _arrivals(device: torch.device) -> Tensor:
    """All products share these counters, so no two may run at once on different streams."""
    return torch.zeros(_PROGRAMS, dtype=torch.int32, device=device)
