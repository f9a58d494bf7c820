"""Paged attention through the Triton kernels."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from formwork.engine.gpu import kernels
from formwork.engine.gpu.layout import PassBuffers, max_splits
from formwork.engine.models.layers import AttentionLayer, StatefulLayers

BLOCK_SIZE = 16
_MAX_DIM = 512
_MERGED_HEADS = 4


def attention_obstacle(layers: Sequence[AttentionLayer]) -> str | None:
    """Why the kernels can't serve these layers, or None where they can."""
    for layer in layers:
        if layer.key_dim != layer.value_dim:
            return "the model's keys and values differ in size"
        if layer.key_dim > _MAX_DIM:
            return f"the model's heads are wider than {_MAX_DIM}"
        if layer.heads > _tile_rows(layer) * layer.kv_heads:
            return f"more than {_tile_rows(layer)} of the model's heads share a KV head"
    return None


def tile_tokens(layers: Sequence[AttentionLayer]) -> int:
    return min(_tile_rows(layer) // (layer.heads // layer.kv_heads) for layer in layers)


class TritonAttention:
    """An `Attend` for whichever pass `buffers` holds when the kernels run."""

    def __init__(self, layers: StatefulLayers, caches: Sequence[Tensor], buffers: PassBuffers) -> None:
        self._layers, self._caches, self._buffers = layers, caches, buffers

    def __call__(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        buffers, cache, pool = self._buffers, self._caches[layer.cache], self._layers.pool(layer.window)
        tokens, heads, dim = query.shape
        padded_dim = max(16, triton.next_power_of_2(dim))
        splits = max_splits(tokens)
        output = cache.new_empty(query.shape)
        partial = cache.new_empty((tokens, heads, splits, dim), dtype=torch.float32)
        log_weights = partial.new_empty((tokens, heads, splits))

        self.store(layer, key, value)
        kernels.attend_tiles[min(tokens * splits, 2 * buffers.full_load), layer.kv_heads](
            *_with_strides(query, cache.dtype),
            cache,
            buffers.header,
            buffers.tiles,
            buffers.tables,
            partial,
            log_weights,
            float(layer.scale),
            HEADS=heads,
            KV_HEADS=layer.kv_heads,
            DIM=dim,
            BLOCK_SIZE=BLOCK_SIZE,
            POOL=pool,
            POOLS=len(buffers.slots),
            WINDOW=layer.window,
            SOFTCAP=layer.softcap,
            ROWS=_tile_rows(layer),
            PADDED_DIM=padded_dim,
            **_tuning(dim, cache.dtype),
        )
        kernels.merge_splits[tokens, triton.cdiv(heads, _MERGED_HEADS)](
            buffers.header,
            buffers.positions,
            buffers.slots[0],
            output,
            partial,
            log_weights,
            layer.sinks,
            HEADS=heads,
            DIM=dim,
            MERGED_HEADS=_MERGED_HEADS,
            PADDED_DIM=padded_dim,
        )
        return output

    def store(self, layer: AttentionLayer, key: Tensor, value: Tensor) -> None:
        if not layer.stores_kv:
            return
        cache = self._caches[layer.cache]
        kernels.store_kv[len(key),](
            *_with_strides(key, cache.dtype),
            *_with_strides(value, cache.dtype),
            self._buffers.slots[self._layers.pool(layer.window)],
            cache,
            KV_HEADS=layer.kv_heads,
            DIM=layer.key_dim,
            PADDED_HEADS=triton.next_power_of_2(layer.kv_heads),
            PADDED_DIM=triton.next_power_of_2(layer.key_dim),
        )


def _tile_rows(layer: AttentionLayer) -> int:
    """64 is the least that Hopper's matrix unit takes, but that many of the widest heads spill registers."""
    return 64 if layer.key_dim <= 256 else 32


def _with_strides(states: Tensor, dtype: torch.dtype) -> tuple[Tensor, int, int]:
    states = states.to(dtype)
    if states.stride(2) != 1:
        states = states.contiguous()
    return states, states.stride(0), states.stride(1)


def _tuning(dim: int, dtype: torch.dtype) -> dict[str, int]:
    """As many keys a round as fit the registers, and the 99 KiB of shared memory of the smaller cards."""
    if dtype == torch.float32 or dim > 256:
        return {"KEYS": 16, "num_warps": 8, "num_stages": 1}
    if dim <= 64 or dim == 128:  # Between them, masking a head's padding takes more registers.
        return {"KEYS": 64, "num_warps": 4, "num_stages": 3}
    return {"KEYS": 32, "num_warps": 8, "num_stages": 2}
