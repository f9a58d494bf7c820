"""Tracks a sequence through a JSON schema, reusing the masks that earlier replies cached for each state."""

from formwork.grammar.backends import Backends, MatcherPool
from formwork.grammar.guides.checked import CheckedGuide
from formwork.grammar.guides.layout import Layout
from formwork.grammar.guides.memos import DeferredMatcher, Memo, memos_for
from formwork.grammar.guides.passages import Passages
from formwork.grammar.json.checker import JsonChecker, Progress
from formwork.grammar.json.cursor import JsonCursor
from formwork.grammar.json.lexer import LexerState
from formwork.grammar.json.state_keys import StateKey, state_key
from formwork.grammar.protocols import NO_RUN, Bitmask, ForcedRun, Value
from formwork.grammar.vocabulary.tokens import is_legal

_STOPPED = StateKey(None, LexerState(), b"", False, 0)


class SchemaGuide(CheckedGuide[Progress]):
    checker: JsonChecker
    matcher: DeferredMatcher

    def __init__(
        self, pool: MatcherPool, backends: Backends, checker: JsonChecker, passages: Passages | None
    ) -> None:
        super().__init__(pool, backends, checker, Layout(), passages)
        self.matcher = DeferredMatcher(self.matcher)
        self.may_quote = checker.has_quotes
        self._store = memos_for(backends)
        self._memos = [self._memo_here()]
        """For each position in the reply, the cached mask and forced tokens of the grammar state there."""
        self._cursor = checker.cursor(self.states[0], self.text)
        self._cursor_state = self.states[0]

    def cursor(self) -> JsonCursor:
        if (state := self.states[-1]) is not self._cursor_state:
            self._cursor, self._cursor_state = self._cursor.moved_to(state.scan), state
        return self._cursor

    def value(self) -> Value | None:
        return self.cursor().value()

    def fill_mask(self, mask: Bitmask) -> None:
        memo, state = self._memos[-1], self.states[-1]
        if memo is None or self._dead.reach(len(self.text)):
            super().fill_mask(mask)
            return
        if memo.mask is None:
            self.fill_matcher_mask(mask)
            self.checker.lexer.narrow(state.lexed, mask)
            memo.is_dead_end = not mask.any()
            memo.mask = self._store.keep(mask)
        else:
            mask[:] = memo.mask
        self.checker.narrow_by_values(state, self.text, mask)

    def plain_tokens(self) -> Bitmask | None:
        memo = self._memos[-1]
        is_free = memo and memo.in_free_string and not self.may_quote and not self._dead.reach(len(self.text))
        return self.checker.lexer.plain if is_free else None

    def known_mask(self) -> Bitmask | None:
        memo = self._memos[-1]
        if memo is None or memo.mask is None or memo.is_dead_end or self._dead.reach(len(self.text)):
            return None
        return None if self.checker.narrows_by_values(self.states[-1]) else memo.mask

    def accept(self, token: int) -> bool:
        memo = self._memos[-1]
        if memo and memo.in_free_string and is_legal(self.checker.lexer.plain, token):
            if not self.may_quote and not self._dead.reach(len(self.text)):
                self._append_plain(token, memo)
                return True
            following: Memo | None = memo
        elif memo is None or (following := memo.following.get(token)) is None:
            return self._accept_anew(token, memo)
        if not self._defer(token):
            return False
        self._memos.append(following)
        return True

    def truncate(self, position: int) -> None:
        super().truncate(position)
        del self._memos[position + 1 :]

    def release(self) -> None:
        if self._pool is not None:
            self._pool.checkin(self.matcher.inner)
            self._pool = None

    def matcher_run(self) -> ForcedRun:
        if (memo := self._memos[-1]) is None or self.has_stopped:
            return super().matcher_run()
        if memo.in_free_string:
            return NO_RUN
        place, coalescer = self.place(), self.coalescer
        if (text := memo.forced_texts.get(place)) is None:
            text = memo.forced_texts[place] = coalescer.forced_text(self.matcher, place)
            self._store.charge(len(text))
        encoded = coalescer.encode(self.tokens, text)
        if (run := memo.forced_runs.get((text, encoded))) is None:
            run = memo.forced_runs[text, encoded] = coalescer.run_over(self.matcher, text, encoded)
            self._store.charge(8 * len(encoded))
        return run

    def _append_plain(self, token: int, memo: Memo) -> None:
        """Appends an escape-free token to an unconstrained JSON string. The checker reads it later."""
        self.text += self._pieces[token]
        end, (start, _, _, lexed, scan) = len(self.text), self.states[-1]
        self.tokens.append(token)
        self.states.append(Progress(start, end, end, lexed, scan))
        self.offsets.append(end)
        self.matcher.deferred.append(token)
        self._memos.append(memo)

    def _accept_anew(self, token: int, memo: Memo | None) -> bool:
        is_known = memo and memo.mask is not None and is_legal(memo.mask, token)
        if not (self._defer(token) if is_known else super().accept(token)):
            return False
        self._memos.append(following := self._memo_here())
        if memo and following:
            memo.following[token] = following
            self._store.charge()
        return True

    def _defer(self, token: int) -> bool:
        if accepted := self.advance(token):
            self.matcher.deferred.append(token)
        return accepted

    def _memo_here(self) -> Memo | None:
        key = _STOPPED if self.has_stopped else state_key(self.states[-1], self.text)
        return key and self._store.of((self.checker.identity, key), key.in_free_string, key.size)
