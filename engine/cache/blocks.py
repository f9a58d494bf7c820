"""Who holds which block of the paged KV cache, and which blocks can be found again by their tokens."""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable
from hashlib import blake2b


class BlockTable:
    """One sequence's blocks."""

    def __init__(self, salt: str) -> None:
        self.blocks: list[int] = []
        self.digests = [blake2b(salt.encode(errors="surrogatepass"), digest_size=16).digest()]
        """`digests[n]` stands for the salt and the tokens of the first `n` blocks, all of them shared."""


class BlockPool:
    """Each block is in exactly one of three states: held, idle (kept for its prefix) or empty."""

    def __init__(self, block_count: int, block_size: int) -> None:
        self.block_count = block_count
        self.block_size = block_size
        self._holders: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()
        # A stack, so that a quiet server keeps using the same memory.
        self._empty = list(reversed(range(block_count)))
        self._by_digest: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def usage(self) -> float:
        return len(self._holders) / self.block_count

    def room(self, table: BlockTable) -> int:
        """The length to which a table could grow now."""
        return (len(table.blocks) + len(self._idle) + len(self._empty)) * self.block_size

    def adopt_prefix(self, table: BlockTable, tokens: list[int]) -> int:
        """Start an empty table with the cached blocks that begin `tokens`, and return their length."""
        while (len(table.blocks) + 1) * self.block_size <= len(tokens):
            digest = self._next_digest(table, tokens)
            if (block := self._by_digest.get(digest)) is None:
                break
            self._idle.pop(block, None)
            self._holders[block] += 1
            table.blocks.append(block)
            table.digests.append(digest)
        return len(table.blocks) * self.block_size

    def grow(self, table: BlockTable, length: int) -> bool:
        """Make a table cover `length` tokens, or change nothing and return False."""
        if length > self.room(table):
            return False
        while len(table.blocks) * self.block_size < length:
            block = self._empty.pop() if self._empty else self._evict()
            self._holders[block] = 1
            table.blocks.append(block)
        return True

    def share(self, table: BlockTable, tokens: list[int], length: int) -> None:
        """Let others find the full blocks of `tokens[:length]`, which must never be taken back."""
        while len(table.digests) * self.block_size <= length:
            block = table.blocks[len(table.digests) - 1]
            digest = self._next_digest(table, tokens)
            table.digests.append(digest)
            if self._by_digest.setdefault(digest, block) == block:
                self._digest_of[block] = digest

    def release(self, table: BlockTable) -> None:
        # Last block first: a prefix is then evicted from its end, and what is left stays usable.
        while table.blocks:
            block = table.blocks.pop()
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._digest_of:
                    self._idle[block] = None
                else:
                    self._empty.append(block)
        del table.digests[1:]

    def forget_prefixes(self) -> None:
        self._empty += self._idle
        self._idle.clear()
        self._by_digest.clear()
        self._digest_of.clear()

    def check_integrity(self, tables: Iterable[BlockTable]) -> None:
        """Assert the invariants, given every table in use."""
        assert Counter(block for table in tables for block in table.blocks) == self._holders
        assert sorted([*self._holders, *self._idle, *self._empty]) == list(range(self.block_count))
        assert {digest: block for block, digest in self._digest_of.items()} == self._by_digest
        assert self._digest_of.keys() - self._holders.keys() == self._idle.keys()

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._by_digest[self._digest_of.pop(block)]
        return block

    def _next_digest(self, table: BlockTable, tokens: list[int]) -> bytes:
        start = (len(table.digests) - 1) * self.block_size
        content = array("i", tokens[start : start + self.block_size]).tobytes()
        return blake2b(table.digests[-1] + content, digest_size=16).digest()
