"""A user's automaton over token ids, checked, and cut down to the states that can reach an end."""

from collections import defaultdict, deque
from functools import lru_cache

from formwork.grammar.constraints import Dfa
from formwork.grammar.errors import ConstraintRefused
from formwork.grammar.protocols import Bitmask
from formwork.grammar.vocabulary import Vocabulary
from formwork.grammar.vocabulary.tokens import mask_of

MAX_TRANSITIONS = 1_000_000
CACHED_MASKS = 256

STOPPED = None
State = int | None


class Automaton:
    """A user's automaton over token ids, after checking.

    Stop tokens lead from accepting states to `STOPPED`.
    """

    def __init__(self, dfa: Dfa, vocabulary: Vocabulary) -> None:
        exits = _read_exits(dfa, vocabulary)
        self.start = dfa.start
        self._stop_tokens = vocabulary.stop_tokens
        self._way_out = _shortest_ways_out(exits)
        if dfa.start not in self._way_out:
            raise ConstraintRefused(
                f"The DFA has no path from its start, {dfa.start}, to an accepting state."
            )
        self.exits: dict[State, dict[int, State]] = {STOPPED: {}} | {
            state: {
                token: target
                for token, target in exits[state].items()
                if target is STOPPED or target in self._way_out
            }
            for state in self._way_out
        }
        # The cache refers to the table and not to `self`, so an evicted automaton is freed at once.
        table, words = self.exits, vocabulary.mask_words
        self._mask = lru_cache(CACHED_MASKS)(lambda state: mask_of(list(table[state]), words))

    def mask(self, state: State) -> Bitmask:
        return self._mask(state)

    def single_exits(self, state: State, limit: int) -> list[int]:
        tokens: list[int] = []
        while state is not STOPPED and len(tokens) < limit:
            token, exits = self._way_out[state], self.exits[state]
            if len(exits) > (len(self._stop_tokens) if token in self._stop_tokens else 1):
                break
            tokens.append(token)
            state = exits[token]
        return tokens

    def shortest_ending(self, state: State) -> list[int]:
        tokens = []
        while state is not STOPPED:
            tokens.append(self._way_out[state])
            state = self.exits[state][tokens[-1]]
        return tokens


def _read_exits(dfa: Dfa, vocabulary: Vocabulary) -> dict[State, dict[int, State]]:
    if len(dfa.transitions) > MAX_TRANSITIONS:
        count = len(dfa.transitions)
        raise ConstraintRefused(f"The DFA has {count:,} transitions; the limit is {MAX_TRANSITIONS:,}.")
    exits: dict[State, dict[int, State]] = defaultdict(dict)
    accepting = set(dfa.accept)
    for index, (state, token, target) in enumerate(dfa.transitions):
        if not 0 <= token < vocabulary.size or not vocabulary.pieces[token]:
            raise _refusal(index, f"has the token id {token}, which is not in this model's vocabulary")
        if token in vocabulary.stop_tokens:
            if target not in dfa.accept:
                raise _refusal(index, f"has the stop token {token}, so it must lead to an accepting state")
            accepting.add(state)
        elif exits[state].setdefault(token, target) != target:
            raise _refusal(index, f"is a second way out of state {state} with the token id {token}")
    for state in accepting:
        exits[state] |= dict.fromkeys(vocabulary.stop_tokens, STOPPED)
    return exits


def _refusal(index: int, problem: str) -> ConstraintRefused:
    return ConstraintRefused(f"The DFA's transition {index} {problem}.", f"/transitions/{index}")


def _shortest_ways_out(exits: dict[State, dict[int, State]]) -> dict[State, int]:
    """Maps each automaton state that can reach acceptance to the first token of a shortest path there."""
    entries: dict[State, dict[State, int]] = defaultdict(dict)
    for state, ways in exits.items():
        for token, target in ways.items():
            entries[target].setdefault(state, token)
    way_out: dict[State, int] = {}
    queue: deque[State] = deque([STOPPED])
    while queue:
        for state, token in entries[queue.popleft()].items():
            if state not in way_out:
                way_out[state] = token
                queue.append(state)
    return way_out
