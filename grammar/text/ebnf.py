"""A grammar in EBNF or GBNF, matched by xgrammar."""

from collections.abc import Callable

from formwork.grammar.backends import Backends, Source, byte_backends
from formwork.grammar.backends.bytes import byte_vocabulary
from formwork.grammar.constraints import Ebnf
from formwork.grammar.guides.grammar import MatcherGrammar
from formwork.grammar.protocols import Bitmask, Matcher
from formwork.grammar.text.gbnf import to_xgrammar
from formwork.grammar.text.text import check_satisfiable, check_text_limits
from formwork.grammar.vocabulary.tokens import legal_tokens

MAX_FORCED_BYTES = 256


def compile_ebnf(constraint: Ebnf, backends: Backends) -> MatcherGrammar:
    check_text_limits(constraint.text, "grammar")
    # Apart, so that a broken grammar is refused before a worker loads xgrammar, and torch with it.
    source = Source("xgrammar", "ebnf", backends.workers.call(to_xgrammar, constraint.text))
    backends.workers.call(_vet, source, preload="xgrammar")
    over_tokens, over_bytes = backends.backend("xgrammar").compile(source), _compile_over_bytes(source)
    pool = backends.pool(lambda: _TwinMatcher(over_tokens(), over_bytes(), backends.vocabulary.pieces))
    check_satisfiable(pool, backends, "grammar")
    return MatcherGrammar(pool, backends)


def _vet(source: Source) -> None:
    _forced_bytes(_compile_over_bytes(source)())


def _compile_over_bytes(source: Source) -> Callable[[], Matcher]:
    return byte_backends().backend("xgrammar").compile(source)


def _forced_bytes(over_bytes: Matcher) -> bytes:
    vocabulary = byte_vocabulary()
    mask = vocabulary.empty_mask()
    forced = b""
    while len(forced) < MAX_FORCED_BYTES:
        over_bytes.fill_mask(mask)
        legal = legal_tokens(mask)
        if len(legal) != 1 or legal[0] in vocabulary.stop_tokens or not over_bytes.accept(legal[0]):
            break
        forced += vocabulary.pieces[legal[0]]
    over_bytes.rollback(len(forced))
    return forced


class _TwinMatcher:
    """An EBNF matcher that finds forced text with a second matcher, over single bytes.

    xgrammar's own search has no bound, and a few rules that each double the next fix gigabytes.
    """

    def __init__(self, over_tokens: Matcher, over_bytes: Matcher, pieces: list[bytes]) -> None:
        self._over_tokens = over_tokens
        self._over_bytes = over_bytes
        self._pieces = pieces
        self._tokens: list[int] = []
        self._bytes_taken: list[int] = []
        """For each token that the byte-level matcher has caught up with, how many bytes it took."""

    def fill_mask(self, mask: Bitmask) -> None:
        self._over_tokens.fill_mask(mask)

    def accept(self, token: int) -> bool:
        accepted = self._over_tokens.accept(token)
        if accepted:
            self._tokens.append(token)
        return accepted

    def rollback(self, count: int) -> None:
        self._over_tokens.rollback(count)
        position = len(self._tokens) - count
        self._over_bytes.rollback(sum(self._bytes_taken[position:]))
        del self._tokens[position:], self._bytes_taken[position:]

    def forced_bytes(self) -> bytes:
        of_byte = byte_backends().tokens.of_byte
        for token in self._tokens[len(self._bytes_taken) :]:
            self._bytes_taken.append(sum(self._over_bytes.accept(of_byte[b]) for b in self._pieces[token]))
        return _forced_bytes(self._over_bytes)

    def reset(self) -> None:
        self._over_tokens.reset()
        self._over_bytes.reset()
        self._tokens.clear()
        self._bytes_taken.clear()
