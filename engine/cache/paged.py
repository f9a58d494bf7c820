"""The cache of layers that keep something for each token: full attention, or any sliding window."""

from dataclasses import dataclass, field

from formwork.engine.cache.blocks import BlockPool

KEPT_SEQUENCES = 2
"""The prefix cache may always keep so many sequences of the greatest length that it has seen."""


@dataclass
class BlockTable:
    """One sequence's block table: the numbers of its KV cache blocks in one pool."""

    blocks: list[int] = field(default_factory=list)
    first_held: int = 0
    """The index of the first KV block that a sequence still holds.

    Earlier ones have left its sliding window.
    """
    num_shared: int = 0

    @property
    def held(self) -> list[int]:
        return self.blocks[self.first_held :]


class PagedCache:
    def __init__(
        self, block_count: int, block_size: int, window: int | None = None, idle_limit: int | None = None
    ) -> None:
        self.pool = BlockPool(block_count, idle_limit)
        self._block_size = block_size
        self._window = window

    def has_prefix(self, hashes: list[bytes], count: int) -> bool:
        """Whether the prefix cache has the KV needed to resume after a prompt's first `count` blocks."""
        first = self._first_visible(count * self._block_size)
        return all(hashes[index] in self.pool for index in reversed(range(first, count)))

    def adopt(self, hashes: list[bytes]) -> BlockTable:
        first = self._first_visible(len(hashes) * self._block_size)
        return BlockTable(
            [0] * first + [self.pool.acquire(each) for each in hashes[first:]], first, len(hashes)
        )

    def capacity(self, table: BlockTable) -> int:
        """Returns the length in tokens to which a sequence's block table could grow now."""
        return (len(table.blocks) + self.pool.num_free) * self._block_size

    def grow(self, table: BlockTable, length: int) -> None:
        while len(table.blocks) * self._block_size < length:
            table.blocks.append(self.pool.allocate())

    def share(self, table: BlockTable, hashes: list[bytes]) -> None:
        for index in range(max(table.num_shared, table.first_held), len(hashes)):
            self.pool.share(table.blocks[index], hashes[index])
        table.num_shared = max(table.num_shared, len(hashes))

    def slide(self, table: BlockTable, position: int) -> None:
        """Frees a sequence's cache blocks that lie behind the sliding window at `position`."""
        while table.first_held < self._first_visible(position):
            self.pool.free(table.blocks[table.first_held])
            table.first_held += 1

    def can_roll_back(self, table: BlockTable, position: int) -> bool:
        return table.first_held <= self._first_visible(position)

    def free(self, table: BlockTable) -> None:
        self.pool.keep_idle(KEPT_SEQUENCES * len(table.blocks))
        # Last block first: a prefix is then evicted from its end, and what is left stays usable.
        for block in reversed(table.held):
            self.pool.free(block)

    def _first_visible(self, position: int) -> int:
        return 0 if self._window is None else max(position - self._window + 1, 0) // self._block_size
