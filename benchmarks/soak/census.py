"""The `formwork` command, which also answers each byte on stdin with a census of its memory.

Stores are found among the process's objects, so that a new cache can't be left out of the soak.
"""

import ctypes
import gc
import json
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from typing import Any

from cachetools import Cache

from formwork.engine.speculative.history import MAX_CONTEXTS, History
from formwork.grammar.backends.pool import MAX_IDLE
from formwork.grammar.guides import memos
from formwork.server.cli.main import main

Fill = tuple[str, float, float]
"""One of the server's bounded stores in a memory census: its name, its size and its limit."""

_MEMO = type(lru_cache(len))
RULE_SHARE = 1 / 3
"""The share of xgrammar's cache limit that rules can fill. The rest is for whole grammars."""
_most_held: dict[memos.Memos, int] = {}


class _MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def _malloc_bytes() -> int:
    """Returns the bytes that malloc has in use, by glibc's `mallinfo2`."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _MallocInfo
    counts = mallinfo2().counts
    return counts[4] + counts[7]


def _fills(owner: Any) -> Iterator[Fill]:
    kind = type(owner)
    if kind is _MEMO:
        info = owner.cache_info()
        if owner.__module__.startswith("formwork.") and info.maxsize:
            yield f"{owner.__module__.rpartition('.')[2]}.{owner.__name__}", info.currsize, info.maxsize
    elif kind.__name__ == "BlockPool":
        yield "BlockPool", owner.block_count - len(owner._empty), owner.block_count
    elif kind.__name__ == "MatcherPool":
        yield "MatcherPool", len(owner._idle), MAX_IDLE
    elif kind is memos.Memos:
        # They are all dropped when they outgrow their room, so it is their most that shows them full.
        _most_held[owner] = max(_most_held.get(owner, 0), owner._bytes)
        yield "Memos", _most_held[owner], memos.MAX_BYTES
    elif kind.__name__ == "XgrammarBackend":
        if limit := owner.compiler.cache_limit_bytes:
            yield "XgrammarBackend", owner.compiler.get_cache_size_bytes(), limit * RULE_SHARE
    elif str(kind.__module__).startswith("formwork."):
        if kind is History:
            yield "History.followers", len(owner.followers), MAX_CONTEXTS
        for name, value in getattr(owner, "__dict__", {}).items():
            if isinstance(value, Cache):
                yield f"{kind.__name__}.{name}", value.currsize, value.maxsize


def _owners(objects: Iterable[Any]) -> list[Any]:
    return [each for each in objects if any(_fills(each))]


@cache
def _frozen_owners() -> list[Any]:
    """Finds the stores that existed at start-up, which the server's frozen heap hides later."""
    gc.unfreeze()
    owners = _owners(gc.get_objects())
    gc.freeze()
    return owners


def census() -> dict[str, Any]:
    """Counts the process's stores, objects and memory. Of a repeated store it gives the fullest."""
    gc.collect()
    owners = _frozen_owners() + _owners(objects := gc.get_objects())
    fills = sorted(fill for owner in owners for fill in _fills(owner))
    return {
        "stores": {name: (held, bound) for name, held, bound in fills},
        "objects": Counter(type(each).__name__ for each in objects),
        "python_blocks": sys.getallocatedblocks(),
        "malloc_bytes": _malloc_bytes(),
    }


def _answer() -> None:
    # Unbuffered, since a daemon thread must not hold a buffer's lock when the process exits.
    with open(0, "rb", buffering=0) as questions, open(1, "w") as answers:
        while questions.read(1):
            print(json.dumps(census()), file=answers, flush=True)


if __name__ == "__main__":
    threading.Thread(target=_answer, daemon=True).start()
    main()
