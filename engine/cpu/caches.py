"""Lays out the memory of the KV cache and of recurrent state for the CPU kernels."""

from collections import Counter
from typing import Any, NamedTuple

import torch

from formwork.engine.cache.sizing import CacheCosts, CacheSizes
from formwork.engine.cpu.arena import Arena
from formwork.engine.cpu.library import Struct, address, ffi
from formwork.engine.errors import NotFusable

FLOAT_BYTES = 4


class _Paged(NamedTuple):
    cache: Struct
    window: int | None


class CacheLayout:
    """Collects the caches that a model's layers need, and lays out their memory.

    Layers register first. Their pointers are set once the caches' sizes are known.
    """

    def __init__(self, kernels: Any, arena: Arena) -> None:
        self._kernels, self._arena = kernels, arena
        self._pools: dict[int | None, int] = {None: 0}
        self._paged: list[_Paged] = []
        self._recurrences: list[Struct] = []

    def add_paged(self, window: int | None, token_bytes: int) -> Struct:
        """Registers one layer's paged cache in the pool for its window, and returns its C struct."""
        pool = self._pools.setdefault(window, len(self._pools))
        if pool >= self._kernels.MAX_POOLS:
            raise NotFusable(f"the model's layers have more than {pool - 1} lengths of window")
        cache = ffi.new("Cache *", {"pool": pool, "block_bytes": token_bytes * self._kernels.lanes})
        self._paged.append(_Paged(cache, window))
        return cache

    def add_recurrence(self, recurrence: Struct) -> None:
        self._recurrences.append(recurrence)

    @property
    def step_size(self) -> int:
        """Returns the most floats of scratch memory that any recurrent layer needs for one token."""
        return max((recurrence.step_size for recurrence in self._recurrences), default=0)

    def costs(self) -> CacheCosts:
        tokens: Counter[int | None] = Counter()
        for cache, window in self._paged:
            tokens[window] += cache.block_bytes // self._kernels.lanes
        return CacheCosts(
            token=tokens[None],
            window_token={window: tokens[window] for window in self._pools if window},
            state=FLOAT_BYTES * sum(recurrence.slot_size for recurrence in self._recurrences),
            ring_token=FLOAT_BYTES * sum(recurrence.step_size for recurrence in self._recurrences),
        )

    def allocate(self, sizes: CacheSizes) -> None:
        block_counts = [sizes.block_count, *(window.block_count for window in sizes.windows)]
        for cache, _ in self._paged:
            blocks = block_counts[cache.pool]
            blocks += -blocks % self._kernels.cache_run_blocks
            cache.blocks = address(self._arena.empty(blocks, cache.block_bytes, dtype=torch.uint8))
        if spec := sizes.recurrent:
            for mixer in self._recurrences:
                mixer.slots = address(self._arena.empty(spec.slot_count, mixer.slot_size))
                mixer.rings = address(self._arena.empty(spec.ring_count, spec.ring_tokens, mixer.step_size))
