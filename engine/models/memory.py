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
"""The share of the host's free memory that caches may take, since other programs and replicas need some."""
HOST_IDLE_BYTES = 256 * 10**6
"""The memory that the prefix cache may take on a CPU before any prompt has come back for more."""
HOST_STEP_TOKENS = 256
"""The default token budget of a CPU pass. A larger one is no cheaper, and would delay streams."""

SizeCaches = Callable[[CacheCosts, EngineOptions, int, int, int], CacheSizes]
"""A function that sizes a runner's caches, such as `host_cache_sizes`."""


def free_host_bytes() -> int:
    """Returns the free memory of the host, within the container's limit if there is one."""
    free = psutil.virtual_memory().available
    for path in CGROUP_LIMITS:
        if path.exists() and (limit := path.read_text().strip()).isdigit():
            free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return free


def return_freed_memory() -> None:
    """Asks glibc to return freed memory to the system. It would keep blocks of a few megabytes."""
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
    if options.kv_cache_tokens is None and costs.token:
        return sizes._replace(idle_limit=HOST_IDLE_BYTES // (costs.token * block_size))
    return sizes
