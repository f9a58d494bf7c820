"""A pool of KV cache blocks, with reference counts and lookup by hash for the prefix cache."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from itertools import takewhile

WORTHWHILE_SHARE = 0.25
"""The share of a prompt's uncached blocks that must have been evicted for the prefix cache to grow."""


class BlockPool:
    """Allocates the blocks of one cache, and counts who holds each.

    Each block is in exactly one of three states: held, idle (kept for its hash) or empty.

    On a CPU, a block takes memory only from its first use. So past `idle_limit` idle blocks, the oldest is
    reused before a new one. The limit rises to what the prompts turn out to need.
    """

    def __init__(self, block_count: int, idle_limit: int | None = None) -> None:
        self.block_count = block_count
        self._idle_limit = block_count if idle_limit is None else idle_limit
        self._num_used = self._num_evicted = 0
        self._evicted: OrderedDict[bytes, int] = OrderedDict()
        """For each hash that the limit evicted lately, the evictions less the idle blocks at that time."""
        self._holders: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()
        # A stack, so that a quiet server keeps using the same memory.
        self._empty = list(reversed(range(block_count)))
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash in self._by_hash

    @property
    def num_free(self) -> int:
        return len(self._idle) + len(self._empty)

    def allocate(self) -> int:
        """Allocates a cache block: an empty one, or else the one that has been idle longest."""
        is_new = bool(self._empty) and self._empty[-1] == self._num_used
        if self._empty and not (is_new and len(self._idle) > self._idle_limit):
            block = self._empty.pop()
            self._num_used += is_new
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_hash[block_hash := self._hash_of.pop(block)]
            if is_new:
                self._remember_evicted(block_hash)
        self._holders[block] = 1
        return block

    def keep_idle(self, count: int) -> None:
        """Raises the limit on idle blocks to at least `count`."""
        self._idle_limit = max(self._idle_limit, count)

    def note_misses(self, hashes: list[bytes]) -> None:
        """Raises the limit on idle blocks to one that would have spared a prompt much of these misses."""
        lost = list(takewhile(self._evicted.__contains__, hashes))
        if lost and len(lost) >= WORTHWHILE_SHARE * len(hashes):
            self.keep_idle(self._num_evicted - min(map(self._evicted.__getitem__, lost)))

    def acquire(self, block_hash: bytes) -> int:
        """Adds a reference to the prefix cache's block with this hash, and returns the block's number."""
        block = self._by_hash[block_hash]
        self._idle.pop(block, None)
        self._holders[block] += 1
        return block

    def share(self, block: int, block_hash: bytes) -> None:
        """Publishes a held block under its hash, for the prefix cache. Its contents must not change again."""
        if (twin := self._by_hash.get(block_hash)) is not None and twin in self._idle:
            # The held copy takes over, or the hash would be lost with the idle one's eviction.
            del self._idle[twin], self._hash_of[twin], self._by_hash[block_hash]
            self._empty.append(twin)
        if self._by_hash.setdefault(block_hash, block) == block:
            self._hash_of[block] = block_hash

    def free(self, block: int) -> None:
        self._holders[block] -= 1
        if not self._holders[block]:
            del self._holders[block]
            if block in self._hash_of:
                self._idle[block] = None
            else:
                self._empty.append(block)

    def forget_hashes(self) -> None:
        self._empty += self._idle
        self._idle.clear()
        self._by_hash.clear()
        self._hash_of.clear()

    def check_integrity(self, held: Iterable[int]) -> None:
        """Asserts the block pool's invariants. `held` lists each block once for each of its holders."""
        assert Counter(held) == self._holders
        assert sorted([*self._holders, *self._idle, *self._empty]) == list(range(self.block_count))
        assert {block_hash: block for block, block_hash in self._hash_of.items()} == self._by_hash
        assert self._hash_of.keys() - self._holders.keys() == self._idle.keys()

    def _remember_evicted(self, block_hash: bytes) -> None:
        self._evicted[block_hash] = self._num_evicted - len(self._idle)
        self._evicted.move_to_end(block_hash)
        self._num_evicted += 1
        if len(self._evicted) > self.block_count:
            self._evicted.popitem(last=False)
