"""A stand-in for the cache manager, which makes the segments of any runner without a scheduler."""

import random
from copy import copy

from formwork.engine.cache.specs import StatePlan
from formwork.engine.protocols import Segment


class Caches:
    """Hands out a runner's blocks, slots and rings in no order, and none twice."""

    def __init__(self, runner):
        self.info = info = runner.info
        shuffled = lambda count: random.Random(count).sample(range(count), count)  # noqa: E731
        self.pools = [shuffled(spec.block_count) for spec in (info, *info.windows)]
        self.slots = shuffled(info.recurrent.slot_count) if info.recurrent else []
        self.rings = shuffled(info.recurrent.ring_count) if info.recurrent else []
        # What a table holds in place of a block that its window has left behind.
        self.stale = [pool[0] for pool in self.pools]

    def sequence(self, tokens, **fields):
        """Starts a sequence in the caches. `fields` go into each of its `Segment`s."""
        return CachedSequence(self, list(tokens), fields)


class CachedSequence:
    def __init__(self, caches, tokens, fields):
        self.tokens = tokens
        self.computed = 0
        self._caches = caches
        self._fields = fields
        self._tables = [[] for _ in caches.pools]
        self._committed = 0
        self._source = None
        self._take_state()

    def next(self, count=None, tentative=0):
        """The next `count` tokens, or the rest, with logits for each.

        The last `tentative` tokens so far can be rolled back, unless an earlier pass has committed them.
        """
        info = self._caches.info
        start = self.computed
        tokens = self.tokens[start:][:count]
        self.computed = end = start + len(tokens)
        for table, pool in zip(self._tables, self._caches.pools, strict=True):
            table += [pool.pop() for _ in range(len(table), -(-end // info.block_size))]
        blocks, *window_blocks = map(list, self._tables)
        for table, spec, stale in zip(window_blocks, info.windows, self._caches.stale[1:], strict=True):
            behind = max(0, start - spec.window + 1) // info.block_size
            table[:behind] = [stale] * behind
        state = self._plan(start, max(self._committed, end - tentative)) if info.recurrent else None
        offsets = list(range(len(tokens)))
        return Segment(tokens, start, blocks, offsets, tuple(window_blocks), state, **self._fields)

    def draft(self, tokens):
        """Run `tokens` in place of the sequence's own. All of them can be rolled back."""
        own, self.tokens = self.tokens, self.tokens[: self.computed] + tokens
        segment = self.next(tentative=len(tokens))
        self.tokens = own
        return segment

    def roll_back(self, count):
        self.computed -= count
        assert self.computed >= self._committed

    def fork(self, tokens):
        """A sequence that starts from this one's caches, which must end on a block and be committed.

        It reads this one's state, so it must have its first pass before this one has its next.
        """
        info = self._caches.info
        assert (
            self.computed % info.block_size == 0 and tokens[: self.computed] == self.tokens[: self.computed]
        )
        assert not info.recurrent or self._committed == self.computed
        fork = copy(self)
        fork.tokens = list(tokens)
        fork._tables = [table[: self.computed // info.block_size] for table in self._tables]
        fork._take_state()
        return fork

    def _take_state(self):
        if self._caches.info.recurrent:
            self._slot, self._ring = self._caches.slots.pop(), self._caches.rings.pop()

    def _plan(self, start, commit):
        saves = ((commit, self._slot),)
        plan = StatePlan(self._source, self._committed, saves, self._ring, keep_from=max(start, commit))
        self._source, self._committed = self._slot, commit
        return plan
