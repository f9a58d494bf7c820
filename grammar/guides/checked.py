"""A guide for constraints that masks enforce only in part: it checks values, and retries those that fail."""

import sys
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Generic

from formwork.grammar.backends import Backends, MatcherPool
from formwork.grammar.errors import ConstraintUnmet, GrammarError
from formwork.grammar.guides.checker import Checker, Cursor, State, Violation
from formwork.grammar.guides.layout import Layout, Place
from formwork.grammar.guides.matching import MatcherGuide, accepted_run, rejected
from formwork.grammar.guides.passages import Passages, no_passage
from formwork.grammar.guides.probe import Probe
from formwork.grammar.guides.recovery import STOP, DeadPrefixes
from formwork.grammar.protocols import Bitmask, ForcedRun, Transcript
from formwork.grammar.vocabulary.tokens import is_legal

MAX_RETRIES = 64
"""The most retries after failed value checks, counted since the reply's final text last grew."""


class CheckedGuide(MatcherGuide, Generic[State]):
    may_quote = True

    def __init__(
        self,
        pool: MatcherPool,
        backends: Backends,
        checker: Checker[State],
        layout: Layout | None = None,
        passages: Passages | None = None,
    ) -> None:
        super().__init__(pool, backends)
        self.checker = checker
        self.text = bytearray()
        self.states = [checker.begin(0, passages)]
        """The value checker's state before the reply's first token, and after each one."""
        self.offsets = [0]
        """The length of the reply's text after each token."""
        self.held_from = sys.maxsize
        self._layout = layout
        self._pieces = backends.vocabulary.pieces
        self._dead = DeadPrefixes(backends)
        self._foreseen: list[tuple[State, int, State]] = []
        """The value checker's steps over the last forced tokens, kept for reuse when they are accepted.

        Each is a state, a token and the next state, and the last step comes first.
        """
        self._floor = 0
        self._retries = 0
        self._failures: dict[tuple[str | None, int], int] = {}
        self._last_error: GrammarError | None = None

    @property
    def settled(self) -> int:
        if self.has_stopped:
            return len(self.tokens)
        held = self.position_of(min(self.checker.held(self.states[-1]), self.held_from))
        return max(held, min(self._floor, len(self.tokens)))

    @property
    def transcript(self) -> Transcript:
        return self

    def cursor(self) -> Cursor | None:
        return self.checker.cursor(self.states[-1], self.text)

    def place(self) -> Place | None:
        """The reply's place in its JSON layout, if forced tokens are to continue that layout."""
        return self._layout.follow(self.text) if self._layout else None

    def fill_mask(self, mask: Bitmask) -> None:
        super().fill_mask(mask)
        self._dead.narrow(self.text, mask)
        self.checker.narrow(self.states[-1], self.text, mask)

    def accept(self, token: int) -> bool:
        if not self.matcher.accept(token):
            return False
        if not (accepted := self.advance(token)):
            self.matcher.rollback(1)
        return accepted

    def advance(self, token: int) -> bool:
        """Runs the value checks on a token that the grammar's matcher allows, as a part of `accept`."""
        state, foreseen = self.states[-1], self._foreseen
        following: State | Violation
        if foreseen and foreseen[-1][0] is state and foreseen[-1][1] == token:
            following = foreseen.pop()[2]
            self.text += b"" if token in self._stop_tokens else self._pieces[token]
        elif isinstance(following := self._read(state, token), Violation):
            del self.text[self.offsets[-1] :]
            return False
        self.tokens.append(token)
        self.states.append(following)
        self.offsets.append(len(self.text))
        return True

    def truncate(self, position: int) -> None:
        if position < len(self.tokens):
            super().truncate(position)
            del self.states[position + 1 :], self.offsets[position + 1 :]
            del self.text[self.offsets[-1] :]

    def forced_run(self) -> ForcedRun:
        """Returns the forced tokens that pass the value checks, or the rest of a word being quoted."""
        if self.may_quote and (rest := self._rest_of_word()):
            return ForcedRun(rest)
        run = self.matcher_run()
        if not run.tokens:
            return run
        state = self.states[-1]
        foreseen: list[tuple[State, int, State]] = []
        for token in run.tokens:
            following = self._read(state, token)
            if isinstance(following, Violation):
                run = ForcedRun(run.tokens[: len(foreseen)])
                break
            foreseen.append((state, token, following))
            state = following
        del self.text[self.offsets[-1] :]
        self._foreseen = foreseen[::-1]
        return run

    def matcher_run(self) -> ForcedRun:
        return self.coalescer.run(self.matcher, self.tokens, self.place())

    def recover(self, refused: int | None) -> int:
        violation, text = self._diagnose(refused)
        if not isinstance(violation.error, ConstraintUnmet):
            raise violation.error
        if self.settled > self._floor:
            self._floor, self._retries = self.settled, 0
            self._failures.clear()
        self._retries += 1
        self._last_error = violation.error
        dead = self._rule_out(violation, text) if self._retries <= MAX_RETRIES else None
        if dead is None:
            raise violation.error
        self._dead.add(dead, self.offsets[self._floor])
        self._foreseen = []
        self.truncate(min(self.position_of(len(prefix) - 1) for prefix in dead if text.startswith(prefix)))
        return len(self.tokens)

    def _rest_of_word(self) -> list[int]:
        cursor = self.cursor()
        text, needed = cursor.continuation() if cursor else (b"", 0)
        if not needed:
            return []
        tokens = self.backends.retokenizer.encode(self.tokens, text)
        # Where the passages part, a longer token may span the end of what they share.
        ends = accumulate(len(self._pieces[token]) for token in tokens)
        return accepted_run(
            self,
            len(self.tokens),
            tokens[: sum(end <= needed and (end == needed or end < len(text)) for end in ends)],
        )

    def _read(self, state: State, token: int) -> State | Violation:
        """Appends a token's text to the reply, and returns the value checks' new state or a violation."""
        start = len(self.text)
        if token in self._stop_tokens:
            if self._dead.cover(self.text + STOP, start):
                return self._dead_end(start + 1)
            return self.checker.finish(state, self.text) or state
        self.text += self._pieces[token]
        if self._dead.cover(self.text, start):
            return self._dead_end(len(self.text))
        return self.checker.advance(state, self.text, len(self.text))

    def _diagnose(self, refused: int | None) -> tuple[Violation, bytes]:
        """Returns the failed check behind a refused token or an empty mask, and the text that failed."""
        if refused is None:
            return self._dead_end(len(self.text)), bytes(self.text)
        with Probe(self.matcher, self.backends.retokenizer) as probe:
            outcome = self._read(self.states[-1], refused) if probe.allows(refused) else None
        text = bytes(self.text) + (STOP if refused in self._stop_tokens else b"")
        del self.text[self.offsets[-1] :]
        if not isinstance(outcome, Violation):
            raise rejected(refused)
        return outcome, text

    def _dead_end(self, end: int) -> Violation:
        blamed = self._last_error if self.settled <= self._floor else None
        if blamed is None and (value := self.value()) and value.is_quote:
            blamed = no_passage(value.pointer)
        return Violation(blamed or ConstraintUnmet("No token can continue the reply validly."), end)

    def _rule_out(self, violation: Violation, text: bytes) -> set[bytes] | None:
        """Returns the reply prefixes to ban after a failed value check, or None if no retry is possible.

        The failed text is dead for certain. An earlier choice goes too, if the violation suggests one.
        """
        floor = self.offsets[self._floor]
        cuts: list[int] = []
        if violation.retreats:
            value = violation.error.pointer, min(violation.retreats)
            count = self._failures[value] = self._failures.get(value, -1) + 1
            retreat = max(floor, violation.retreats[count % len(violation.retreats)])
            cuts = [retreat, *(end for end in self.offsets if retreat < end < violation.end)]
        tokens = self.tokens[:]
        dead = self._trace(text[: violation.end], floor)
        # The first token from the retreat on that was a real choice.
        for start, end in pairwise(cuts) if dead else ():
            self._replay(tokens, end)
            if not text[end - 1 : end].isspace() and (choice := self._trace(text[:end], start)):
                return choice | (dead or set())
        self._replay(tokens, min(map(len, dead or [text])))
        return dead

    def _trace(self, dead: bytes, floor: int) -> set[bytes] | None:
        return self._dead.trace(dead, floor, self._next_bytes, self._between_values)

    def _replay(self, tokens: list[int], offset: int) -> None:
        """Accepts a reply's `tokens` again after a rollback, up to the token that holds `offset`."""
        for token in tokens[len(self.tokens) :]:
            if len(self.text) + len(self._pieces[token]) > offset or not self.accept(token):
                return

    def _next_bytes(self, stem: bytes) -> Iterator[bytes]:
        self.truncate(self.position_of(len(stem)))
        mask = self.backends.vocabulary.empty_mask()
        with Probe(self.matcher, self.backends.retokenizer) as probe:
            if probe.take_text(stem[len(self.text) :]):
                self.fill_matcher_mask(mask)
                state = self._state_after(stem)
                if not isinstance(state, Violation):
                    self.checker.narrow(state, bytearray(stem), mask)
        if is_legal(mask, self._stop_tokens[0]):
            yield STOP
        yield from (
            bytes([byte]) for byte, token in self.backends.tokens.of_byte.items() if is_legal(mask, token)
        )

    def _state_after(self, stem: bytes) -> State | Violation:
        return self.checker.advance(self.states[self.position_of(len(stem))], bytearray(stem), len(stem))

    def _between_values(self, stem: bytes) -> bool:
        state = self._state_after(stem)
        return not isinstance(state, Violation) and self.checker.between_values(state)

    def position_of(self, offset: int) -> int:
        """Returns the index of the reply's token that holds the byte at `offset`."""
        return bisect_right(self.offsets, offset) - 1
