"""Softmax attention, and its rotary positions."""

from typing import Any, NamedTuple

from formwork.engine.cpu.builder import Builder
from formwork.engine.cpu.caches import FLOAT_BYTES
from formwork.engine.cpu.layers.decoder import Part
from formwork.engine.cpu.library import Struct
from formwork.engine.errors import NotFusable
from formwork.engine.models.architecture import sliding_window


class Projections(NamedTuple):
    query: Struct
    key: Struct | None
    value: Struct | None
    output: Struct


def projections(builder: Builder, module: Any, output: str = "o_proj") -> Projections:
    maps = (getattr(module, name, None) for name in ("q_proj", "k_proj", "v_proj", output))
    return Projections._make(linear and builder.linear(linear) for linear in maps)


def attention(
    builder: Builder, module: Any, maps: Projections, shares: Part | None = None, **fields: Any
) -> Part:
    """`fields` are further ones of `Attention`. A layer without keys reads the cache of `shares`."""
    kernels, dim = builder.kernels, module.head_dim
    if dim % builder.panel or dim > kernels.max_head_dim:
        raise NotFusable(
            f"the model's head size is not a multiple of {builder.panel} up to {kernels.max_head_dim}"
        )
    heads = maps.output.matrix.inputs // dim
    kv_heads = heads // module.num_key_value_groups
    window = sliding_window(module.config, module.layer_idx)
    reach = min(window or builder.max_context, builder.max_context)
    # A key and a value, each with its scale.
    token_bytes = kv_heads * 2 * (dim * kernels.cache_number_bytes + FLOAT_BYTES)
    pool = reach if reach < builder.max_context else None
    struct = builder.new(
        "Attention",
        **maps._asdict(),
        cache=shares.struct.cache if shares else builder.caches.add_paged(pool, token_bytes),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=dim,
        window=reach,
        sliding=window is not None,
        scale=module.scaling,
        **fields,
    )
    return Part(kernels.ATTENTION, struct, stateful=shares is None)


def rope(builder: Builder, rotary: Any, layer_type: str | None = None) -> Struct:
    """Layers of one type share it, so that a row's angles are found once."""
    if layer_type not in builder.ropes:
        prefix = f"{layer_type}_" if layer_type else ""
        frequencies = getattr(rotary, f"{prefix}inv_freq")
        builder.ropes[layer_type] = builder.new(
            "Rope",
            frequencies=frequencies,
            count=len(frequencies),
            offset=sum(2 * earlier.count for earlier in builder.ropes.values()),
            scale=getattr(rotary, f"{prefix}attention_scaling"),
        )
    return builder.ropes[layer_type]
