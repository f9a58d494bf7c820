"""RMSNorm, with the residual addition or the gate that comes before it."""

# Triton takes a parameter's annotation as an order to the compiler, so only constants have one.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from formwork.engine.families.spec import parts


class Norm(parts.Norm):
    def __call__(self, states: Tensor) -> Tensor:
        return add_and_normalize(states, None, self)[1]


def add_and_normalize(
    residual: Tensor,
    update: Tensor | None,
    norm: Norm | None,
    update_norm: Norm | None = None,
    update_scale: float = 1.0,
    residual_scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Adds an update to the residual, and returns the sum and its normalized form.

    The sum is `(residual + update_scale * update_norm(update)) * residual_scale`.
    """
    tokens, width = residual.shape
    total = residual if update is None else residual.new_empty(tokens, width)
    normalized = total if norm is None else residual.new_empty(tokens, width)
    _add_and_normalize[tokens,](
        residual.contiguous(),
        None if update is None else update.contiguous(),
        *(update_norm or (None, 0.0)),
        float(update_scale),
        float(residual_scale),
        total,
        *(norm or (None, 0.0)),
        normalized,
        **_row_settings(width),
    )
    return total, normalized


def normalize_gated(states: Tensor, gates: Tensor, norm: Norm, group: int, gate_first: bool) -> Tensor:
    """Applies a gated RMSNorm to each `group` of columns, before or after the product with `silu(gates)`."""
    tokens, width = states.shape
    output = gates.new_empty(tokens, width)
    _normalize_gated[tokens, width // group](
        states, gates, gates.stride(0), *norm, output, GATE_FIRST=gate_first, **_row_settings(group)
    )
    return output


def _row_settings(width: int) -> dict[str, int]:
    padded = triton.next_power_of_2(width)
    return {"WIDTH": width, "PADDED": padded, "num_warps": min(16, max(1, padded // 512))}


@triton.jit
def _normalized(values, weights, real, epsilon, WIDTH: tl.constexpr):
    return values * tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon) * tl.load(weights, real, 0.0)


@triton.jit
def _add_and_normalize(
    residual,
    update,
    update_weight,
    update_epsilon,
    update_scale,
    residual_scale,
    total,
    weight,
    epsilon,
    normalized,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
):
    columns = tl.arange(0, PADDED)
    places, real = tl.program_id(0) * WIDTH + columns, columns < WIDTH
    values = tl.load(residual + places, real, 0.0).to(tl.float32)
    if update is not None:
        added = tl.load(update + places, real, 0.0).to(tl.float32)
        if update_weight is not None:
            added = _normalized(added, update_weight + columns, real, update_epsilon, WIDTH)
        values = (values + update_scale * added) * residual_scale
        tl.store(total + places, values, mask=real)
    if weight is not None:
        tl.store(normalized + places, _normalized(values, weight + columns, real, epsilon, WIDTH), mask=real)


@triton.jit
def _normalize_gated(
    states,
    gates,
    gate_stride,
    weight,
    epsilon,
    output,
    GATE_FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
):
    token, real = tl.program_id(0), tl.arange(0, PADDED) < WIDTH
    columns = tl.program_id(1) * WIDTH + tl.arange(0, PADDED)
    places = token * tl.num_programs(1) * WIDTH + columns
    values = tl.load(states + places, real, 0.0).to(tl.float32)
    gate = tl.load(gates + token * gate_stride + columns, real, 0.0).to(tl.float32)
    gate *= tl.sigmoid(gate)
    if GATE_FIRST:
        values = _normalized(values * gate, weight + columns, real, epsilon, WIDTH)
    else:
        values = _normalized(values, weight + columns, real, epsilon, WIDTH) * gate
    tl.store(output + places, values, mask=real)
