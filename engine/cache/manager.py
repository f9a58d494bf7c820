"""The cache manager: one interface to the caches of every kind of layer."""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import takewhile

from formwork.engine.cache.hashing import BlockHashes
from formwork.engine.cache.paged import BlockTable, PagedCache
from formwork.engine.cache.recurrent import RecurrentCache, RecurrentState
from formwork.engine.cache.sizing import WINDOW_ROLLBACK_TOKENS, CacheSizes
from formwork.engine.cache.specs import StatePlan


@dataclass(eq=False)
class Allocation:
    """The blocks and state slots that one sequence holds in the caches. Only the manager changes it."""

    hashes: BlockHashes
    branch_points: set[int]
    """The block counts at which other prompts may branch off this one. Recurrent state is saved there."""
    num_computed: int = 0
    tables: list[BlockTable] = field(default_factory=list)
    """The sequence's KV block tables: full attention's, then one for each sliding window.

    The list is empty while the sequence holds no blocks.
    """
    state: RecurrentState | None = None
    capacity: int = 0
    """How many tokens the sequence's allocated KV blocks can hold, in every pool."""
    next_share: int = 0
    """The sequence length at which it will have one more full block for the prefix cache."""

    def fork(self) -> "Allocation":
        """Returns an empty cache allocation for another reply to the same prompt."""
        return Allocation(self.hashes.fork(), set(self.branch_points))


class CacheManager:
    """Gives sequences their blocks and state slots in the caches of every kind of layer.

    Tokens are *settled* once nothing can take them back. Only those are hashed, and so shared.
    """

    def __init__(self, sizes: CacheSizes, block_size: int, step_tokens: int) -> None:
        self.block_size = block_size
        self._step_tokens = step_tokens
        self._full = PagedCache(sizes.block_count, block_size, idle_limit=sizes.idle_limit)
        self._windows = [PagedCache(spec.block_count, block_size, spec.window) for spec in sizes.windows]
        self._paged = [self._full, *self._windows]
        self._recurrent = RecurrentCache(sizes.recurrent) if sizes.recurrent else None

    @property
    def usage(self) -> float:
        """The share of KV cache blocks that are in use, in the fullest pool."""
        return max(1 - cache.pool.num_free / cache.pool.block_count for cache in self._paged)

    def look_up(self, hashes: list[bytes]) -> int:
        """Returns how many of a prompt's leading tokens the prefix cache has, for every kind of layer."""
        for count in range(self._blocks_with_kv(hashes), 0, -1):
            has_state = self._recurrent is None or hashes[count - 1] in self._recurrent.pool
            if has_state and all(window.has_prefix(hashes, count) for window in self._windows):
                return count * self.block_size
        return 0

    def attach(self, allocation: Allocation, hashes: list[bytes]) -> bool:
        """Gives a new sequence the KV blocks of its longest cached prefix. False if no state slot is free."""
        if self._recurrent and not self._recurrent.has_room:
            return False
        allocation.num_computed = self.look_up(hashes)
        allocation.branch_points.add(found := self._blocks_with_kv(hashes))
        self._full.pool.note_misses(hashes[found:])
        cached = hashes[: allocation.num_computed // self.block_size]
        allocation.tables = [cache.adopt(cached) for cache in self._paged]
        allocation.capacity = allocation.num_computed
        allocation.next_share = allocation.num_computed + self.block_size
        if self._recurrent:
            allocation.state = self._recurrent.adopt(cached[-1] if cached else None, allocation.num_computed)
        return True

    def allocate(self, allocation: Allocation, length: int, spare: int = 0) -> bool:
        """Allocates KV blocks for a sequence of `length` tokens, if `spare` more would fit too.

        Otherwise it changes nothing and returns False. A sliding window's pool gives only the blocks that the
        next pass can reach.
        """
        reach = min(length, allocation.num_computed + self._step_tokens)
        needs = list(
            zip(self._paged, allocation.tables, [length] + [reach] * len(self._windows), strict=True)
        )
        if any(cache.capacity(table) < need + spare for cache, table, need in needs):
            return False
        for cache, table, need in needs:
            cache.grow(table, need)
        allocation.capacity = min(len(table.blocks) for table in allocation.tables) * self.block_size
        return True

    def room_for_draft(self, allocation: Allocation, length: int) -> int:
        """Returns how many draft tokens the caches have room for, after a sequence's `length` tokens."""
        room = min(map(PagedCache.capacity, self._paged, allocation.tables)) - length
        return min(room, self._recurrent.max_draft) if self._recurrent else room

    def share(self, allocation: Allocation, hashes: list[bytes]) -> None:
        """Publishes a sequence's blocks to the prefix cache, even before the pass that fills them."""
        for cache, table in zip(self._paged, allocation.tables, strict=True):
            cache.share(table, hashes)
        allocation.next_share = (allocation.tables[0].num_shared + 1) * self.block_size

    def plan_state(
        self, allocation: Allocation, hashes: list[bytes], stable: int, end: int
    ) -> StatePlan | None:
        """Plans how a pass up to token `end` updates a sequence's recurrent state and snapshots.

        `hashes` are those of the sequence's settled blocks before `end`.
        """
        if not self._recurrent or not allocation.state:
            return None
        snapshots = {
            count * self.block_size: hashes[count - 1]
            for count in allocation.branch_points
            if allocation.state.position // self.block_size < count <= len(hashes)
        }
        return self._recurrent.plan(allocation.state, stable, end, snapshots)

    def commit(self, allocation: Allocation, num_tokens: int) -> None:
        """Records that a pass has computed `num_tokens` more of a sequence's tokens."""
        allocation.num_computed += num_tokens
        if self._recurrent and allocation.state:
            self._recurrent.commit(allocation.state)

    def roll_back(self, allocation: Allocation, position: int) -> int:
        """Rolls a sequence's caches back to `position`, and returns how many tokens stay computed.

        If a sliding window or a recurrent state has moved on too far, it frees the allocation and returns 0.
        """
        tables = zip(self._paged, allocation.tables, strict=True)
        has_state = allocation.state is None or allocation.state.position <= position
        if has_state and all(cache.can_roll_back(table, position) for cache, table in tables):
            allocation.num_computed = position
        else:
            self.free(allocation)
        return allocation.num_computed

    def slide_windows(self, allocation: Allocation, stable: int) -> None:
        """Frees a sequence's KV blocks behind each sliding window.

        No rollback is expected to before `stable`.
        """
        position = min(max(stable, allocation.num_computed - WINDOW_ROLLBACK_TOKENS), allocation.num_computed)
        for window, table in zip(self._windows, allocation.tables[1:], strict=True):
            window.slide(table, position)

    def free(self, allocation: Allocation) -> None:
        for cache, table in zip(self._paged, allocation.tables, strict=False):
            cache.free(table)
        if self._recurrent and allocation.state:
            self._recurrent.free(allocation.state)
        allocation.num_computed, allocation.capacity, allocation.tables, allocation.state = 0, 0, [], None

    def reset_prefix_cache(self) -> None:
        for cache in self._paged:
            cache.pool.forget_hashes()

    def check_integrity(self, allocations: Collection[Allocation]) -> None:
        """Asserts that the cache pools' reference counts agree with all live allocations."""
        for index, cache in enumerate(self._paged):
            cache.pool.check_integrity(block for each in allocations for block in each.tables[index].held)
        if self._recurrent:
            states = [each.state for each in allocations if each.state]
            self._recurrent.pool.check_integrity(slot for state in states for slot in state.held)

    def _blocks_with_kv(self, hashes: list[bytes]) -> int:
        return sum(1 for _ in takewhile(self._full.pool.__contains__, hashes))
