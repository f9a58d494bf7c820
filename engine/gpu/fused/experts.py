"""Runs all experts of an MoE layer in a fixed number of kernel launches, as a CUDA graph needs."""

# Triton takes a parameter's annotation as an order to the compiler, so only constants have one.
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from transformers import PreTrainedModel

from formwork.engine.gpu.packed.matrix import PackedMatrix
from formwork.engine.gpu.packed.packing import pack_plain
from formwork.engine.gpu.packed.products import Grouping, multiply_experts, tile_tokens
from formwork.engine.gpu.packed.weight import PackedWeight
from formwork.engine.weights.skeleton import holds_experts

_CHOICES_AT_ONCE = 1024


class Experts:
    """A fused replacement for the `forward` of transformers' module of experts."""

    def __init__(self, module: Any) -> None:
        self._count = module.down_proj.shape[0]
        self._up = _stack(module, "gate_up_proj" if module.has_gate else "up_proj")
        self._down = _stack(module, "down_proj")
        self.activate: Callable[[Tensor], Tensor] = module._apply_gate if module.has_gate else module.act_fn

    def __call__(self, states: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        (up, up_bias), (down, down_bias) = self._up, self._down
        grouping = group_choices(choices, self._count)
        inner = self.activate(multiply_experts(states, up, self._count, up_bias, grouping))
        outputs = multiply_experts(inner, down, self._count, down_bias, grouping, weights.contiguous())
        return outputs.unflatten(0, choices.shape).sum(1)


def fuse_experts(model: PreTrainedModel) -> None:
    """Gives each of a model's modules of experts a fused `forward`. The modules and their hooks stay."""
    for module in model.modules():
        if holds_experts(module) and not module.has_post_expert_norm:
            module.forward = Experts(module)


def restore_experts(model: PreTrainedModel) -> None:
    for module in model.modules():
        if isinstance(module.forward, Experts):
            del module.forward
            model.set_experts_implementation("eager")  # Only that takes packed experts one at a time.


def group_choices(choices: Tensor, experts: int) -> Grouping:
    count = choices.numel()
    tokens = tile_tokens(triton.cdiv(count, experts), most=128)
    order = choices.new_empty(count, dtype=torch.int32)
    tiles = order.new_empty(min(count, count // tokens + experts), 3)
    _group_choices[experts,](choices.contiguous(), count, order, tiles, TOKENS=tokens, BLOCK=_CHOICES_AT_ONCE)
    return Grouping(order, tiles, tokens)


def _stack(module: Any, name: str) -> tuple[PackedMatrix, Tensor | None]:
    weight = getattr(module, name)
    if not isinstance(weight, PackedWeight):
        matrix = pack_plain(weight.mT if module.is_transposed else weight)
        setattr(module, name, weight := PackedWeight(matrix, weight, module.is_transposed))
    return weight.matrix, getattr(module, f"{name}_bias").contiguous() if module.has_bias else None


@triton.jit(do_not_specialize=["count"])
def _group_choices(choices, count, order, tiles, TOKENS: tl.constexpr, BLOCK: tl.constexpr):
    """A kernel that groups tokens by the MoE expert that they chose, and cuts each group into tiles.

    Where its tiles start follows from those choices alone, so no program waits for another. That leaves
    up to one empty tile for each expert, and never more tiles than choices.
    """
    expert, offsets = tl.program_id(0), tl.arange(0, BLOCK)
    start = 0
    for first in range(0, count, BLOCK):
        chosen = tl.load(choices + first + offsets, first + offsets < count, expert)
        start += tl.sum((chosen < expert).to(tl.int32))
    end = start
    for first in range(0, count, BLOCK):
        own = (tl.load(choices + first + offsets, first + offsets < count, -1) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(own, 0) - 1, first + offsets, mask=own > 0)
        end += tl.sum(own)
    first_tile = tl.minimum(start, start // TOKENS + expert)
    for tile in range(first_tile, tl.minimum(end, end // TOKENS + expert + 1)):
        tl.store(tiles + tile * 3, expert)
        tl.store(tiles + tile * 3 + 1, start + (tile - first_tile) * TOKENS)
        tl.store(tiles + tile * 3 + 2, end)
