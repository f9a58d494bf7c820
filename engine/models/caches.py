"""The memory in which transformers' layers keep their state between passes, on any device."""

from collections import Counter
from functools import partial

import torch
from torch import Tensor

from formwork.engine.cache.sizing import CacheCosts, CacheSizes
from formwork.engine.models.attention import TorchAttention
from formwork.engine.models.batch import Batch, Indexes
from formwork.engine.models.context import ForwardContext
from formwork.engine.models.device import on_device
from formwork.engine.models.fp8_cache import FP8_CACHE, slot_bytes
from formwork.engine.models.images import image_rows
from formwork.engine.models.layers import AttentionLayer, Convolution, StatefulLayers
from formwork.engine.models.recurrence import RecurrentCache, RecurrentPass


def cache_costs(layers: StatefulLayers, dtype: torch.dtype, fp8_kv: bool = False) -> CacheCosts:
    token: Counter[int | None] = Counter()
    for layer in layers.attention:
        width, kv_dtype = _kv_slot(layer, dtype, fp8_kv)
        token[layer.window] += width * kv_dtype.itemsize * layer.stores_kv
    for convolution in layers.convolutions:
        token[convolution.window] += convolution.channels * dtype.itemsize
    state = ring_token = 0
    for recurrent in layers.recurrent:
        window, channels = recurrent.convolution.weight.shape
        state += recurrent.heads * recurrent.key_dim * recurrent.value_dim * torch.float32.itemsize
        state += (window - 1) * channels * dtype.itemsize
        ring_token += (channels + recurrent.gates) * dtype.itemsize
    return CacheCosts(token[None], {window: token[window] for window in layers.windows}, state, ring_token)


class Caches:
    def __init__(
        self,
        layers: StatefulLayers,
        sizes: CacheSizes,
        block_size: int,
        dtype: torch.dtype,
        device: torch.device,
        fp8_kv: bool = False,
    ) -> None:
        self._layers, self._dtype, self._device = layers, dtype, device
        pools = [sizes.block_count, *(spec.block_count for spec in sizes.windows)]

        def paged(window: int | None, width: int, dtype: torch.dtype = dtype) -> Tensor:
            # Left uninitialized, so that the system commits its pages only as they are written.
            # The row after the last slot is slot -1, to which padding is written.
            return torch.empty(pools[layers.pool(window)] * block_size + 1, width, dtype=dtype, device=device)

        storing = [layer for layer in layers.attention if layer.stores_kv]
        self.kv = [paged(layer.window, *_kv_slot(layer, dtype, fp8_kv)) for layer in storing]
        self.convolution_inputs = {each: paged(each.window, each.channels) for each in layers.convolutions}
        spec = sizes.recurrent
        self._ring_tokens = spec.ring_tokens if spec else 0
        self.recurrent = {
            each: RecurrentCache(each, spec, dtype, device) for each in layers.recurrent if spec
        }

    def context(self, batch: Batch) -> ForwardContext:
        """Builds the forward context for running a batch in plain torch."""
        has_adapters = any(segment.adapter is not None for segment in batch.segments)
        return ForwardContext(
            attend=TorchAttention(self._layers, self.kv, batch),
            convolve=partial(self.convolve, on_device(self.window_slots(batch), self._device)),
            recurrence=self.recurrence(batch),
            adapters=on_device(batch.adapters, self._device) if has_adapters else None,
            images=image_rows(batch, self._device, self._dtype),
        )

    def recurrence(self, batch: Batch) -> RecurrentPass | None:
        return RecurrentPass(self.recurrent, self._ring_tokens, batch) if self.recurrent else None

    def window_slots(self, batch: Batch) -> Indexes:
        """Returns the cache slots of the past inputs that each token's short convolutions read."""
        window = self._layers.convolution_window
        return batch.window_slots(self._layers.pool(window), window)

    def convolve(self, slots: Tensor, convolution: Convolution, inputs: Tensor) -> Tensor:
        """Caches a convolution's inputs and returns its outputs, in fixed shapes for CUDA graphs."""
        cache = self.convolution_inputs[convolution]
        cache[slots[:, -1]] = inputs
        return convolution(cache[slots].masked_fill(slots[:, :, None] < 0, 0)).to(inputs.dtype)


def _kv_slot(layer: AttentionLayer, dtype: torch.dtype, fp8_kv: bool) -> tuple[int, torch.dtype]:
    """Returns the number and the type of the elements in one token's slot of a KV cache."""
    if fp8_kv:
        return slot_bytes(layer), FP8_CACHE
    return layer.kv_heads * (layer.key_dim + layer.value_dim), dtype
