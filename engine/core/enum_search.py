"""Choosing an enum's likeliest whole value, where greedy decoding would take the likeliest first token."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from formwork.engine.events import Logprobs, Origin
from formwork.grammar.protocols import Value

MAX_DETOURS = 4
"""How many other values of an enum are followed."""


@dataclass(slots=True)
class Pick:
    """A token that a reply has taken, or is about to."""

    token: int
    origin: Origin
    scores: Logprobs | None


def text_after(value: Value, piece: bytes) -> bytes:
    """The value's JSON text with one more token, which may run past its end."""
    return value.written + piece if value.written else piece.lstrip()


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


class EnumSearch:
    """A best-first search through one value's tokens. It moves by having the reply go back and write others.

    Only real choices count. A value's forced rest is free, or an option that is worded unusually would
    lose to one that the model never meant.
    """

    def __init__(self, start: int, pieces: list[bytes]) -> None:
        self.start = start
        self.done = False
        self._pieces = pieces
        self._path = _Path(0.0, [], range(0))
        self._best: _Path | None = None
        self._frontier: list[_Path] = []
        self._detours = 0

    @staticmethod
    def applies(value: Value) -> bool:
        return value.is_closed and len(value.listed) > 2 and len(_begun(value.listed, value.written)) > 1

    def observe(self, value: Value, pick: Pick) -> list[Pick] | None:
        """A token was taken. Returns what is to stand from `start` on, if that is to change."""
        before = _begun(value.listed, value.written)
        options = _begun(value.listed, text_after(value, self._pieces[pick.token]))
        logprob, taken = self._path.logprob, self._path.picks
        if pick.scores and pick.origin != "forced":
            same = math.exp(pick.scores.chosen)
            for token, rival in pick.scores.top:
                others = _begun(value.listed, text_after(value, self._pieces[token]))
                if token != pick.token and others in (options, before):
                    same += math.exp(rival)
                elif others and others != options:
                    detour = Pick(token, "sampled", replace(pick.scores, chosen=rival))
                    self._frontier.append(_Path(logprob + rival, [*taken, detour], others))
            logprob += math.log(max(same, 1e-30))
        self._path = _Path(logprob, [*taken, pick], options)
        return self._next()

    def _next(self) -> list[Pick] | None:
        current = self._path
        while len(self._path.options) <= 1 or self._beaten(self._path):
            if not self._beaten(self._path):
                self._best = self._path
            assert self._best
            self._frontier = [path for path in self._frontier if not self._beaten(path)]
            if not self._frontier or self._detours == MAX_DETOURS:
                self._path, self.done = self._best, True
                break
            self._frontier.sort(key=lambda path: path.logprob)
            self._path = self._frontier.pop()
            self._detours += 1
        return None if self._path is current else self._path.picks

    def _beaten(self, path: _Path) -> bool:
        return self._best is not None and path.logprob <= self._best.logprob
