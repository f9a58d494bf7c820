"""Packs a weight matrix as `kernels/linear.h` reads it."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from formwork.engine.cpu.arena import Arena
from formwork.engine.cpu.library import Library, Matrix

STORAGE = {8: torch.int8, 16: torch.int16, 32: torch.float32}
GRAIN = 32
"""A multiple of this many inputs is whole panels, and a whole turn of the streams, on any machine."""
WORD = {8: torch.int16, 16: torch.int32, 32: torch.float32}
"""The weights that one lane multiplies at a time: a pair of integers, or a float."""
MAX_GROUP = {8: 128, 16: 192, 32: 192}
"""How many inputs may share a scale. Smaller groups are more precise, and larger ones faster."""
WEIGHT_NORM = 32700
"""A group's Euclidean norm stays under 2^15 after rounding, or the kernels' sums could overflow."""
PANELS_AT_ONCE = 16


def pack_matrix(
    weight: Tensor, bias: Tensor | None, library: Library, arena: Arena, factor: float = 1.0
) -> Matrix:
    """`weight` is (outputs, inputs). Outputs are multiplied by `factor`, and padded to whole panels."""
    bits, panel = library.weight_bits, library.panel
    outputs, inputs = weight.shape
    panels = -(-outputs // panel)
    group_size = max(size for size in range(GRAIN, MAX_GROUP[bits] + 1, GRAIN) if inputs % size == 0)
    run = library.run_bytes // WORD[bits].itemsize
    turns = inputs * panel * bits // 8 // (library.streams * library.run_bytes)
    weights = arena.empty(library.streams, panels, turns, run, dtype=WORD[bits])
    scales = arena.empty(panels, inputs // group_size, panel)
    for part, part_weights, part_scales in zip(
        weight.split(PANELS_AT_ONCE * panel),
        weights.split(PANELS_AT_ONCE, 1),
        scales.split(PANELS_AT_ONCE),
        strict=True,
    ):
        groups = pad(part, (0, 0, 0, -len(part) % panel)).float().unflatten(1, (-1, group_size))
        values, scale = _quantize(groups, bits)
        steps = values.to(STORAGE[bits]).view(WORD[bits]).view(len(part_scales), panel, -1).mT
        part_weights.copy_(steps.reshape(-1, turns, library.streams, run).permute(2, 0, 1, 3))
        part_scales.copy_(scale.view(len(part_scales), panel, -1).mT * factor)
    return Matrix(
        weights=weights.data_ptr(),
        scales=scales.data_ptr(),
        bias=None
        if bias is None
        else arena.copy(pad(bias.float() * factor, (0, -outputs % panel))).data_ptr(),
        inputs=inputs,
        panels=panels,
        group_size=group_size,
    )


def _quantize(groups: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Values and scales whose products are the weights. `groups` is overwritten."""
    if bits == 32:
        return groups, torch.ones(*groups.shape[:-1], 1)
    if bits == 16:
        # With a power of two, all but the smallest bf16 weights of a group stay exact.
        scale = (groups.norm(dim=-1, keepdim=True) / WEIGHT_NORM).log2().ceil().exp2()
    else:
        scale = groups.abs().amax(-1, keepdim=True) / torch.iinfo(torch.int8).max
    scale = scale.clamp(min=torch.finfo(torch.float32).tiny)
    return groups.div_(scale).round_(), scale
