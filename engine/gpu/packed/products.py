"""Launches the kernels that read a `PackedMatrix`."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import __version__ as triton_version
from triton import cdiv, next_power_of_2

from formwork.engine.gpu import support
from formwork.engine.gpu.packed import kernels, pairs
from formwork.engine.gpu.packed.matrix import STEP, PackedMatrix
from formwork.engine.gpu.packed.scaled import FP8_TOKENS, multiply_fp8

DEQUANTIZED_TOKENS = 512
"""The most tokens that multiply a packed matrix directly. For more, one dequantized copy is cheaper."""
_LEAST_SPLIT_STEPS = 4
_PROGRAMS = 512
"""About how many Triton programs of a matrix product a large GPU runs at once, with up to 32 tokens each."""


class Grouping(NamedTuple):
    """A pass's assignments of tokens to MoE experts, sorted by expert.

    Choice `token * top_k + rank` is that token's choice of that rank.
    """

    order: Tensor
    tiles: Tensor
    """The tiles of an MoE matrix product: each is an expert, and a range of its tokens in `order`."""
    tile_tokens: int


def dequantize(matrix: PackedMatrix, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
    count = len(matrix if rows is None else rows)
    output = matrix.codes.new_empty((count, matrix.inputs), dtype=dtype)
    arguments, constants = _arguments(matrix, dtype)
    kernels.dequantize_rows[cdiv(count, 64), 2 * arguments[2]](
        *arguments, rows, count, output, ROWS=64, **constants
    )
    return output if matrix.order is None else output.index_select(1, matrix.order.argsort())


def multiply(
    states: Tensor, matrix: PackedMatrix, bias: Tensor | None = None, output: Tensor | None = None
) -> Tensor:
    """Computes `states @ matrix.T + bias` for a packed matrix. `output` may be columns of a wider tensor."""
    count, outputs = len(states), len(matrix)
    if matrix.fp8_scales and count > FP8_TOKENS:
        product = multiply_fp8(_in_order(states, matrix), matrix)
        product = product if bias is None else product.add_(bias)
        return product if output is None else output.copy_(product)
    if output is None:
        output = states.new_empty(count, outputs)
    if count > DEQUANTIZED_TOKENS:
        return multiply_plain(states, dequantize(matrix, states.dtype), bias, output)
    states = _in_order(states, matrix)
    arguments, constants = _arguments(matrix, states.dtype)
    tuning = _tuning(matrix, tile_tokens(count, most=128), states)
    token_tiles, row_tiles = cdiv(count, tuning["TOKENS"]), cdiv(outputs, tuning["ROWS"])
    programs = _PROGRAMS * 32 // max(32, tuning["TOKENS"])
    splits = max(1, min(programs // (token_tiles * row_tiles), arguments[2] // _LEAST_SPLIT_STEPS))
    partial = states.new_empty((splits, count, outputs) if splits > 1 else 1, dtype=torch.float32)
    kernels.multiply[token_tiles, row_tiles, splits](
        *arguments,
        outputs,
        bias,
        states,
        states.stride(0),
        count,
        output,
        output.stride(0),
        partial,
        _arrivals(states.device),
        **constants,
        **tuning,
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
    """Multiplies tokens by their chosen experts, giving a row for each choice, times its factor.

    `states` has a row for each token, or for each choice.
    """
    states, outputs = _in_order(states, stack), len(stack) // experts
    output = states.new_empty(len(grouping.order), outputs)
    arguments, constants = _arguments(stack, states.dtype)
    tuning = _tuning(stack, grouping.tile_tokens, states)
    grid = len(grouping.tiles), cdiv(outputs, tuning["ROWS"]), grouping.tile_tokens // tuning["TOKENS"]
    kernels.multiply_experts[grid](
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
        **tuning,
    )
    return output


def tile_tokens(count: int, most: int) -> int:
    return min(most, max(16, next_power_of_2(count)))


def _arguments(matrix: PackedMatrix, dtype: torch.dtype) -> tuple[tuple[Any, ...], dict[str, Any]]:
    (kind, bits, group), factors = matrix.format, matrix.factors
    steps = cdiv(matrix.inputs, STEP)
    has_offsets = factors is not None and factors.shape[2] == 2
    runs_ptx = support.capability(matrix.codes.device) >= (8, 0)
    in_pairs = runs_ptx and factors is not None and factors.dtype == dtype != torch.float32
    ptx, gain = pairs.program(matrix.format, has_offsets, dtype) if in_pairs else (None, 1.0)
    constants = {"KIND": kind, "BITS": bits, "GROUP": group, "OFFSETS": has_offsets, "PTX": ptx, "GAIN": gain}
    return (matrix.codes, factors, steps, matrix.inputs), constants | {"UNIT": 2.0**-matrix.exponent}


def _tuning(matrix: PackedMatrix, tokens: int, states: Tensor) -> dict[str, int]:
    """Chooses the tile size, warps and pipeline stages for a quantized matrix product.

    It takes the largest tile whose sums fit the registers, with as many steps in flight as fit the shared
    memory. More rows share the cost of a step's loads and barriers. Fewer make more programs, to fill the
    card.
    """
    # Only Hopper's tensor cores read the activations from shared memory, and it has over twice as much.
    hopper = support.capability(states.device)[0] == 9
    tokens = min(tokens, 128 if hopper and states.dtype != torch.float32 else 64)
    rows, warps, depth = 128, 4, 64
    if matrix.format.kind == "plain" or states.dtype == torch.float32:
        rows, warps = (128, 8) if tokens == 128 else (64, 4)
    elif hopper:
        rows, warps = (256, 8) if tokens >= 64 else (128, 4)
    elif triton_version.startswith("3.8."):  # It would shuffle the weights between threads to cut a piece.
        rows, warps = (256, 8) if tokens == 64 and matrix.format.bits == 4 else (128, 4)
    elif tokens > 16:
        # Triton 3.6 and 3.7 copy each register of the activations, unless a product takes just 16 inputs.
        rows, depth = 256 if tokens == 64 and matrix.format.bits == 4 else 128, 16
    stages = 1 if states.dtype == torch.float32 else 3 if tokens >= 64 else 4
    tile = {"ROWS": rows, "TOKENS": tokens, "DEPTH": depth, "PADDED": matrix.inputs % STEP > 0}
    return tile | {"num_warps": warps, "num_stages": stages}


def _in_order(states: Tensor, matrix: PackedMatrix) -> Tensor:
    if matrix.order is not None:
        return states.index_select(1, matrix.order)
    return states if states.stride(1) == 1 else states.contiguous()


@cache
def _arrivals(device: torch.device) -> Tensor:
    """Returns the counters with which the programs of a split-K matrix product synchronize.

    All products share them, so no two may run at once.
    """
    return torch.zeros(_PROGRAMS, dtype=torch.int32, device=device)
