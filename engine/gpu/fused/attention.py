"""A fused GPU attention sublayer: one QKV product, one kernel for all norms and RoPE, and attention."""

# Triton takes a parameter's annotation as an order to the compiler, so only constants have one.
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from formwork.engine.families.spec import parts
from formwork.engine.gpu.fused.body import PassInputs
from formwork.engine.gpu.fused.linear import Linear
from formwork.engine.gpu.fused.norm import Norm
from formwork.engine.models.layers import AttentionLayer

_HEADS_AT_ONCE = 8


class Rope(parts.Rope):
    """RoPE for the fused layers.

    Its angles come from transformers' module, so any scaling and M-RoPE apply.
    """

    def rotation(self, inputs: PassInputs) -> tuple[Tensor, Tensor]:
        if self.layer_type not in inputs.rotations:
            kind = [self.layer_type] if self.layer_type else []
            cosines, sines = self.rotary(inputs.embeddings, inputs.positions[None], *kind)
            inputs.rotations[self.layer_type] = cosines[0].contiguous(), sines[0].contiguous()
        return inputs.rotations[self.layer_type]


@dataclass
class Attention:
    layer: AttentionLayer
    project: Linear
    output: Linear
    rope: Rope | None
    norms: Sequence[Norm] = ()
    """The norms applied to each head of the queries, keys and values, in that order. There may be fewer."""
    gated: bool = False
    """Whether an attention layer's query projection also gives a gate for each head's output."""
    scale_growth: tuple[float, int] | None = None
    """The factor and period of query scaling by position: queries grow with log(position / period)."""

    def __post_init__(self) -> None:
        layer = self.layer
        self._heads = [layer.heads, *[layer.kv_heads * layer.stores_kv] * 2]
        weights = [
            norm.weight.expand(heads, -1) for norm, heads in zip(self.norms, self._heads, strict=False)
        ]
        self._norm_weights = torch.cat(weights) if weights else None

    def __call__(self, states: Tensor, inputs: PassInputs) -> Tensor:
        projected = self.project(states)
        output = inputs.context.attend(self.layer, *self._prepare(projected, inputs).split(self._heads, 1))
        if self.gated:
            gates = projected.unflatten(1, (-1, self.layer.key_dim))[:, 1 : 2 * self.layer.heads : 2]
            output = output * gates.sigmoid()
        return self.output(output.flatten(1))

    def _prepare(self, projected: Tensor, inputs: PassInputs) -> Tensor:
        (tokens, width), dim, (heads, kv_heads, _) = projected.shape, self.layer.key_dim, self._heads
        prepared = projected.new_empty(tokens, sum(self._heads), dim)
        cosines, sines = self.rope.rotation(inputs) if self.rope else (None, None)
        growth, period = self.scale_growth or (None, None)
        _prepare_heads[tokens, triton.cdiv(sum(self._heads), _HEADS_AT_ONCE)](
            projected,
            self._norm_weights,
            self.norms[0].epsilon if self.norms else 0.0,
            cosines,
            sines,
            inputs.positions,
            prepared,
            WIDTH=width,
            HEADS=heads,
            KV_HEADS=kv_heads,
            DIM=dim,
            QUERY_STEP=2 if self.gated else 1,
            NORMED=sum(self._heads[: len(self.norms)]),
            PAIRS=len(self.rope.frequencies) if self.rope else 0,
            ANGLES=0 if cosines is None else cosines.shape[1],
            GROWTH=growth,
            PERIOD=period,
            HEADS_AT_ONCE=_HEADS_AT_ONCE,
            PADDED_DIM=triton.next_power_of_2(dim),
        )
        return prepared


@triton.jit
def _prepare_heads(
    projected,
    weights,
    epsilon,
    cosines,
    sines,
    positions,
    prepared,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    QUERY_STEP: tl.constexpr,
    NORMED: tl.constexpr,
    PAIRS: tl.constexpr,
    ANGLES: tl.constexpr,
    GROWTH: tl.constexpr,
    PERIOD: tl.constexpr,
    HEADS_AT_ONCE: tl.constexpr,
    PADDED_DIM: tl.constexpr,
):
    """A kernel that applies norms and RoPE to one token's heads, numbered through queries, keys, values."""
    token = tl.program_id(0)
    heads = tl.program_id(1) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE)[:, None]
    dims = tl.arange(0, PADDED_DIM)[None, :]
    real = (heads < HEADS + 2 * KV_HEADS) & (dims < DIM)
    rotated = (heads < HEADS + KV_HEADS) & (dims < 2 * PAIRS)
    partners = tl.where(dims < PAIRS, dims + PAIRS, dims - PAIRS)
    # The values are the last heads of the row, which may be the keys again.
    places = tl.where(heads < HEADS, heads * QUERY_STEP, heads + HEADS * (QUERY_STEP - 1))
    places = tl.where(heads < HEADS + KV_HEADS, places, heads - HEADS - 2 * KV_HEADS + WIDTH // DIM)
    source = projected + token * WIDTH + places * DIM
    values = tl.load(source + dims, real, 0.0).to(tl.float32)
    others = tl.load(source + partners, rotated, 0.0).to(tl.float32)
    if weights is not None:
        normed = heads < NORMED
        factors = tl.where(normed, tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / DIM + epsilon), 1.0)
        values *= factors * tl.load(weights + heads * DIM + dims, real & normed, 1.0)
        others *= factors * tl.load(weights + heads * DIM + partners, rotated & normed, 1.0)
    if cosines is not None:
        angles = token * ANGLES + tl.where(dims < PAIRS, dims, dims - PAIRS)
        cosine = tl.load(cosines + angles, dims < 2 * PAIRS, 0.0).to(tl.float32)
        sine = tl.load(sines + angles, dims < 2 * PAIRS, 0.0).to(tl.float32)
        values = tl.where(rotated, values * cosine + tl.where(dims < PAIRS, -sine, sine) * others, values)
    if GROWTH is not None:
        periods = (tl.load(positions + token) // PERIOD).to(tl.float32)
        values *= tl.where(heads < HEADS, 1 + GROWTH * tl.log(1 + periods), 1.0)
    tl.store(prepared + (token * (HEADS + 2 * KV_HEADS) + heads) * DIM + dims, values, mask=real)
