"""How large the caches are in the host's memory."""

from collections.abc import Callable
from pathlib import Path

import psutil

from formwork.engine.cache.sizing import CacheCosts, CacheSizes, size_caches
from formwork.engine.errors import ModelRefused
from formwork.engine.options import EngineOptions

CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
HOST_SHARE = 0.25
"""The host's memory is shared with other programs, other replicas among them."""

SizeCaches = Callable[[CacheCosts, EngineOptions, int, int, int], CacheSizes]
"""Like `host_cache_sizes`."""


def free_host_bytes() -> int:
    """Within the machine's memory, and the container's."""
    free = psutil.virtual_memory().available
    for path in CGROUP_LIMITS:
        if path.exists() and (limit := path.read_text().strip()).isdigit():
            free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return free


def spare_host_bytes() -> int:
    """What the KV cache takes by default."""
    return int(free_host_bytes() * HOST_SHARE)


def host_cache_sizes(
    costs: CacheCosts, options: EngineOptions, block_size: int, step_tokens: int, max_context: int
) -> CacheSizes:
    free = free_host_bytes()
    sizes = size_caches(costs, options, block_size, step_tokens, max_context, int(free * HOST_SHARE))
    # Pages are committed as the cache fills, so one that is too large would kill the server much later.
    if (wanted := sizes.total_bytes(costs, block_size)) > free:
        raise ModelRefused(
            f"A KV cache of {sizes.block_count * block_size:,} tokens needs {wanted / 1e9:,.1f} GB, "
            f"and {free / 1e9:.1f} GB are free. Lower --kv-cache-tokens."
        )
    return sizes


def host_block_count(options: EngineOptions, block_size: int, token_bytes: int, max_context: int) -> int:
    free = free_host_bytes()
    # Pages are committed as the cache fills, so one that is too large would kill the server much later.
    if (wanted := (options.kv_cache_tokens or 0) * token_bytes) > free:
        raise ModelRefused(
            f"A KV cache of {options.kv_cache_tokens:,} tokens needs {wanted / 1e9:,.1f} GB, "
            f"and {free / 1e9:.1f} GB are free. Lower --kv-cache-tokens."
        )
    return block_count(options, block_size, token_bytes, spare_host_bytes(), max_context)


def block_count(
    options: EngineOptions, block_size: int, token_bytes: int, spare_bytes: int, max_context: int
) -> int:
    if options.kv_cache_tokens is not None:
        return -(-options.kv_cache_tokens // block_size)
    tokens = min(spare_bytes // token_bytes, options.max_running * max_context)
    if tokens < block_size:
        raise ModelRefused("The model leaves no memory for a KV cache. Choose a smaller one, or free some.")
    return tokens // block_size
