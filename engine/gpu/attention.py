"""Paged attention through the Triton kernels."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from formwork.engine.gpu import kernels, support
from formwork.engine.gpu.layout import MOST_SPLITS, PassBuffers
from formwork.engine.models.fp8_cache import FP8_CACHE
from formwork.engine.models.layers import AttentionLayer, StatefulLayers

BLOCK_SIZE = 16
_MAX_DIM = 512
_MERGED_HEADS = 4


def attention_obstacle(layers: Sequence[AttentionLayer]) -> str | None:
    """Returns why the Triton attention kernels can't serve some layers, or None if they can."""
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
    """Paged attention on the Triton kernels, which read the batch from the fixed input `buffers`."""

    def __init__(self, layers: StatefulLayers, caches: Sequence[Tensor], buffers: PassBuffers) -> None:
        self._layers, self._caches, self._buffers = layers, caches, buffers

    def __call__(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        buffers, cache, pool = self._buffers, self._caches[layer.cache], self._layers.pool(layer.window)
        tokens, heads, dim = query.shape
        padded_dim = max(16, triton.next_power_of_2(dim))
        dtype = value.dtype if cache.dtype == FP8_CACHE else cache.dtype
        output = cache.new_empty(query.shape, dtype=dtype)
        partial = cache.new_empty((buffers.most_partials(tokens), heads, dim), dtype=torch.float32)
        log_weights = partial.new_empty(partial.shape[:2])

        self.store(layer, key, value)
        # The KV heads of a tile start together, so the tiles start in their order.
        kernels.attend_tiles[layer.kv_heads, min(tokens * MOST_SPLITS, 2 * buffers.full_load)](
            *_with_strides(query.to(dtype)),
            cache,
            buffers.header,
            buffers.tiles,
            buffers.tables,
            buffers.partial_starts,
            output,
            partial,
            log_weights,
            layer.sinks,
            float(layer.scale),
            HEADS=heads,
            KV_HEADS=layer.kv_heads,
            DIM=dim,
            WIDTH=cache.stride(0),
            BLOCK_SIZE=BLOCK_SIZE,
            POOL=pool,
            POOLS=len(buffers.slots),
            WINDOW=layer.window,
            SOFTCAP=layer.softcap,
            HAS_FP8=support.has_fp8(cache.device),
            ROWS=_tile_rows(layer),
            PADDED_DIM=padded_dim,
            **_tuning(dim, dtype, cache.device),
        )
        kernels.merge_splits[tokens, triton.cdiv(heads, _MERGED_HEADS)](
            buffers.partial_starts,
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
            *_with_strides(key),
            *_with_strides(value),
            self._buffers.slots[self._layers.pool(layer.window)],
            cache,
            WIDTH=cache.stride(0),
            KV_HEADS=layer.kv_heads,
            DIM=layer.key_dim,
            PADDED_HEADS=triton.next_power_of_2(layer.kv_heads),
            PADDED_DIM=triton.next_power_of_2(layer.key_dim),
        )


def _tile_rows(layer: AttentionLayer) -> int:
    """Returns the rows of an attention tile: 64, the least for Hopper's tensor cores, unless they spill."""
    return 64 if layer.key_dim <= 256 else 32


def _with_strides(states: Tensor) -> tuple[Tensor, int, int]:
    if states.stride(2) != 1:
        states = states.contiguous()
    return states, states.stride(0), states.stride(1)


def _tuning(dim: int, dtype: torch.dtype, device: torch.device) -> dict[str, int]:
    """Chooses the attention kernel's tuning: as many keys a round as fit the registers and shared memory.

    Smaller cards have 99 KiB of that.

    Triton shares the stages between the block table's load and the loads that it leads to. So it takes five
    for a round's keys and values to arrive while the round before is computed. Wide tiles prefetch only where
    the buffers leave a core as many programs: their products take longer than their loads.
    """
    if dtype == torch.float32:
        return {"KEYS": 16, "STAGES": 1, "WIDE_STAGES": 1, "num_warps": 8}
    capability = support.capability(device)
    has_room = capability[0] == 9 or dim <= (64 if capability == (8, 0) else 128)
    stages = {"STAGES": 5, "WIDE_STAGES": 5 if has_room else 3}
    if dim <= 64 or dim == 128:  # Between them, masking a head's padding takes more registers.
        return stages | {"KEYS": 64, "num_warps": 4}
    return stages | {"KEYS": 32 if dim <= 256 else 16, "num_warps": 8}
