"""Divides free memory among the KV cache, the sliding windows' caches and recurrent state."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from formwork.engine.cache.specs import RecurrentSpec, WindowSpec
from formwork.engine.errors import ModelRefused
from formwork.engine.options import EngineOptions

RING_TOKENS = 48
"""How many tokens a recurrent layer's ring buffer of inputs holds. This bounds a draft's length."""
MIN_SNAPSHOTS = 8
WINDOW_ROLLBACK_TOKENS = 64
"""How many tokens of KV are kept behind a sliding window, in case a reply is rolled back."""
WINDOW_PREFIX_TOKENS = 8192
"""How many tokens a sliding window's pool keeps for the prefix cache, beyond what running sequences need."""


@dataclass(frozen=True)
class CacheCosts:
    """The bytes that each kind of cache takes, summed over the layers of that kind."""

    token: int
    """The bytes of one token's KV in the layers with full attention."""
    window_token: Mapping[int, int] = field(default_factory=dict)
    """The KV cache's bytes for one token in the sliding-window layers, by the window's length."""
    state: int = 0
    """The bytes of one slot of recurrent state."""
    ring_token: int = 0


class CacheSizes(NamedTuple):
    """The sizes of a runner's caches, under the names that `RunnerInfo` has for them."""

    block_count: int
    windows: tuple[WindowSpec, ...]
    """The size of each sliding window's pool of KV blocks, in the order of `CacheCosts.window_token`."""
    recurrent: RecurrentSpec | None
    idle_limit: int | None = None
    """How many KV blocks the prefix cache keeps until prompts show a use for more. None for all."""

    def total_bytes(self, costs: CacheCosts, block_size: int) -> int:
        blocks = self.block_count * costs.token
        blocks += sum(spec.block_count * costs.window_token[spec.window] for spec in self.windows)
        return blocks * block_size + _recurrent_bytes(self.recurrent, costs)


def size_caches(
    costs: CacheCosts,
    options: EngineOptions,
    block_size: int,
    step_tokens: int,
    max_context: int,
    spare_bytes: int,
) -> CacheSizes:
    """The largest caches that fit `spare_bytes` and can be of use, unless the options give a size."""
    recurrent = _size_recurrent(costs, options.max_running, spare_bytes // 2) if costs.state else None

    def sizes(block_count: int) -> CacheSizes:
        windows = []
        for window in costs.window_token:
            each = window + WINDOW_ROLLBACK_TOKENS + 2 * block_size
            useful = options.max_running * each + step_tokens + WINDOW_PREFIX_TOKENS
            windows.append(WindowSpec(window, min(block_count, -(-useful // block_size))))
        return CacheSizes(block_count, tuple(windows), recurrent)

    if options.kv_cache_tokens is not None:
        return sizes(-(-options.kv_cache_tokens // block_size))
    counts = range(1, -(-options.max_running * max_context // block_size) + 1)
    block_count = bisect_right(
        counts, spare_bytes, key=lambda count: sizes(count).total_bytes(costs, block_size)
    )
    if not block_count:
        raise ModelRefused("The model leaves no memory for a KV cache. Choose a smaller one, or free some.")
    return sizes(block_count)


def _size_recurrent(costs: CacheCosts, max_running: int, spare_bytes: int) -> RecurrentSpec:
    for running in range(max_running, 0, -1):
        spec = RecurrentSpec(running + max(MIN_SNAPSHOTS, running // 2), running, RING_TOKENS)
        if _recurrent_bytes(spec, costs) <= spare_bytes:
            break
    return spec


def _recurrent_bytes(spec: RecurrentSpec | None, costs: CacheCosts) -> int:
    if spec is None:
        return 0
    return spec.slot_count * costs.state + spec.ring_count * spec.ring_tokens * costs.ring_token
