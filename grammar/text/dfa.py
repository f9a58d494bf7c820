"""The constraint that a reply's tokens are a path through the user's automaton (DFA)."""

from collections import defaultdict
from functools import cache
from typing import cast

from formwork.grammar.backends import Backends
from formwork.grammar.constraints import Dfa
from formwork.grammar.guides.grammar import MatcherGrammar
from formwork.grammar.guides.matching import MatcherGuide
from formwork.grammar.guides.passages import Passages
from formwork.grammar.protocols import Bitmask, ForcedRun, Verdict
from formwork.grammar.text.automaton import STOPPED, Automaton, State

MAX_FORCED_TOKENS = 256


class DfaGrammar(MatcherGrammar):
    def __init__(self, dfa: Dfa, backends: Backends) -> None:
        automaton = self._automaton = Automaton(dfa, backends.vocabulary)
        super().__init__(backends.pool(lambda: _DfaMatcher(automaton)), backends)

    def plain_guide(self, passages: Passages | None) -> MatcherGuide:
        return _DfaGuide(self.pool, self.backends)

    def find_ending(self, guide: MatcherGuide, enough: int) -> list[int]:
        return self._automaton.shortest_ending(cast(_DfaMatcher, guide.matcher).state)

    def check(self, text: str, source: str | None = None) -> Verdict:
        """Checks a text against the automaton. It is accepted if any of its tokenizations is."""
        encoded = text.encode(errors="surrogatepass")
        exits, pieces = self._automaton.exits, self.backends.vocabulary.pieces

        @cache
        def exits_by_first_byte(state: State) -> dict[int, list[tuple[bytes, State]]]:
            grouped: dict[int, list[tuple[bytes, State]]] = defaultdict(list)
            for token, target in exits[state].items():
                if target is not STOPPED:
                    grouped[pieces[token][0]].append((pieces[token], target))
            return grouped

        reached: dict[int, set[State]] = {0: {self._automaton.start}}
        for offset, byte in enumerate(encoded):
            for state in reached.get(offset, ()):
                for piece, target in exits_by_first_byte(state)[byte]:
                    if encoded.startswith(piece, offset):
                        reached.setdefault(offset + len(piece), set()).add(target)
        if any(STOPPED in exits[state].values() for state in reached.get(len(encoded), ())):
            return Verdict(True)
        return Verdict(False, len(encoded[: max(reached)].decode(errors="ignore")))


class _DfaMatcher:
    def __init__(self, automaton: Automaton) -> None:
        self.automaton = automaton
        self._states: list[State] = [automaton.start]

    @property
    def state(self) -> State:
        return self._states[-1]

    def fill_mask(self, mask: Bitmask) -> None:
        mask[:] = self.automaton.mask(self.state)

    def accept(self, token: int) -> bool:
        exits = self.automaton.exits[self.state]
        if token in exits:
            self._states.append(exits[token])
        return token in exits

    def rollback(self, count: int) -> None:
        del self._states[len(self._states) - count :]

    def forced_bytes(self) -> bytes:
        """Returns no forced text, since an automaton fixes tokens, which must not be encoded anew."""
        return b""

    def reset(self) -> None:
        del self._states[1:]


class _DfaGuide(MatcherGuide):
    matcher: _DfaMatcher

    def forced_run(self) -> ForcedRun:
        return ForcedRun(self.matcher.automaton.single_exits(self.matcher.state, MAX_FORCED_TOKENS))
