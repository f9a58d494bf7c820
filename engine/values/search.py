"""Choosing an enum's likeliest whole value, where greedy decoding would take the likeliest first token."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, TypeGuard

from formwork.engine.request import Request
from formwork.engine.values.policy import WANTS_RIVALS, Pick, Reply, Retake, ValuePolicy, text_after
from formwork.grammar.json.cursor import JsonCursor
from formwork.grammar.json.frames import NOTHING_HELD
from formwork.grammar.protocols import Value

MAX_OTHERS = 4
"""How many other values of an enum are followed."""


class WholeValueSearch(ValuePolicy):
    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        self._search: _Search | None = None

    @staticmethod
    def suits(request: Request) -> bool:
        # At a higher temperature, sampling token by token already draws each value as often as it should.
        return request.sampling.greedy

    def wants_scores(self, value: Value | None) -> int:
        return WANTS_RIVALS if _is_undecided(value) else 0

    def held(self, cursor: JsonCursor) -> int:
        search = self._ongoing(len(self.reply.offsets) - 1)
        return self.reply.offsets[search.start] if search else NOTHING_HELD

    def review(self, cursor: JsonCursor) -> Retake | None:
        pick, value, _ = self.reply.steps[-1]
        if not _is_undecided(value):
            self._search = None
            return None
        position = len(self.reply.tokens) - 1
        search = self._ongoing(position) or _Search(position, self.reply.vocabulary.pieces)
        picks = search.observe(value, pick)
        self._search = None if search.done else search
        return None if picks is None else Retake(search.start, picks, (value.call, value.pointer))

    def _ongoing(self, position: int) -> "_Search | None":
        """The search whose path the reply has up to this position. Another revision may have left it."""
        search = self._search
        if search and self.reply.tokens[search.start : position] == [
            each.token for each in search.path.picks
        ]:
            return search
        return None


def _is_undecided(value: Value | None) -> TypeGuard[Value]:
    if value is None or not value.is_closed or len(value.listed) <= 2:
        return False
    return len(_begun(value.listed, value.written)) > 1


def _begun(options: tuple[bytes, ...], text: bytes) -> range:
    """The options that `text` begins, or is all of, as places in sorted order."""
    ordered = _sorted(options)
    if begun := range(bisect_left(ordered, text), bisect_left(ordered, text + b"\xff")):
        return begun
    whole = text.rstrip(b",]} \t\r\n")
    return range(bisect_left(ordered, whole), bisect_right(ordered, whole))


@lru_cache(maxsize=256)
def _sorted(options: tuple[bytes, ...]) -> list[bytes]:
    return sorted(options)


class _Path(NamedTuple):
    logprob: float
    picks: list[Pick]
    options: range
    """Those that it may still become."""


class _Search:
    """A best-first search through one value's tokens. It moves by having the reply go back and write others.

    Only real choices count. A value's forced rest is free, or an option that is worded unusually would
    lose to one that the model never meant.
    """

    def __init__(self, start: int, pieces: list[bytes]) -> None:
        self.start = start
        self.done = False
        self.path = _Path(0.0, [], range(0))
        self._pieces = pieces
        self._best: _Path | None = None
        self._frontier: list[_Path] = []
        self._followed = 0

    def observe(self, value: Value, pick: Pick) -> list[Pick] | None:
        """A token was taken. Returns what is to stand from `start` on, if that is to change."""
        before = _begun(value.listed, value.written)
        options = _begun(value.listed, text_after(value, self._pieces[pick.token]))
        logprob, taken = self.path.logprob, self.path.picks
        if pick.scores and pick.origin != "forced":
            same = math.exp(pick.scores.chosen)
            for token, rival in pick.scores.top:
                others = _begun(value.listed, text_after(value, self._pieces[token]))
                if token != pick.token and others in (options, before):
                    same += math.exp(rival)
                elif others and others != options:
                    other = Pick(token, "sampled", replace(pick.scores, chosen=rival))
                    self._frontier.append(_Path(logprob + rival, [*taken, other], others))
            logprob += math.log(max(same, 1e-30))
        self.path = _Path(logprob, [*taken, pick], options)
        return self._next()

    def _next(self) -> list[Pick] | None:
        current = self.path
        while len(self.path.options) <= 1 or self._beaten(self.path):
            if not self._beaten(self.path):
                self._best = self.path
            assert self._best
            self._frontier = [path for path in self._frontier if not self._beaten(path)]
            if not self._frontier or self._followed == MAX_OTHERS:
                self.path, self.done = self._best, True
                break
            self._frontier.sort(key=lambda path: path.logprob)
            self.path = self._frontier.pop()
            self._followed += 1
        return None if self.path is current else self.path.picks

    def _beaten(self, path: _Path) -> bool:
        return self._best is not None and path.logprob <= self._best.logprob
