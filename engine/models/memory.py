"""The host's memory: what is free, and how large the caches are in it."""

import ctypes
import platform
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


def return_freed_memory() -> None:
    """glibc keeps freed blocks of a few megabytes, such as matrices, until it is asked to return them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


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
