"""Masks of the tokens with which a model may break a schema, where a repair will follow."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import regex

from formwork.caching import CacheEntry
from formwork.grammar.protocols import Bitmask
from formwork.grammar.vocabulary import Vocabulary
from formwork.grammar.vocabulary.retokenizer import retokenizer_for
from formwork.grammar.vocabulary.tokens import TokenIndex, mask_of

_PLAIN = r'[^"\\\x00-\x1f]'


class FreeTokens:
    """One vocabulary's masks of the tokens that may break a schema, where a repair will follow."""

    index: TokenIndex

    def __init__(self, vocabulary: Vocabulary) -> None:
        def matching(pattern: str, among: list[tuple[int, str]]) -> Bitmask:
            fits = regex.compile(pattern, regex.DOTALL).match
            return mask_of([token for token, text in among if fits(text)], vocabulary.mask_words)

        special, pieces = vocabulary.special_tokens, enumerate(vocabulary.pieces)
        ordinary = [(t, piece.decode(errors="replace")) for t, piece in pieces if piece and t not in special]
        quotes, backslashes = ([pair for pair in ordinary if mark in pair[1]] for mark in '"\\')
        self.any = mask_of(
            [*(token for token, _ in ordinary), *vocabulary.stop_tokens], vocabulary.mask_words
        )
        self.in_string = matching(r'[^"\x00-\x1f]*(?:"|\Z)', ordinary)
        self.starting_number = matching(r' ?(?:["<>≤≥~≈+.\u2212\u2013]|\(|-?\p{Sc})', ordinary)
        self.bare_number = matching(r" ?(?:-?[0-9]|-\Z)", ordinary)
        # Units are left to the source: with every word legal, a runner could skip none of the logits.
        self.after_number = matching(r" ?(?:%|[-+*/^:\u00d7\u2013]\Z)", ordinary)
        self.inner_quote = matching(rf'{_PLAIN}*"(?!\s*[,:}}\]])[^\\\x00-\x1f]*\Z', quotes)
        self.after_inner_quote = matching(r' ?[^\s",:}\]`\\][^\\\x00-\x1f]*\Z', ordinary)
        self.second_quote = matching('"', quotes)
        self.escape = matching(rf"{_PLAIN}*\\[^\x00-\x1f]*\Z", backslashes)
        self.opening = matching(r' ?"[^\x00-\x1f]', quotes)
        self.opening_escape = matching(r' ?"\\u?\Z', backslashes)
        self.unknown_escape = matching(
            rf'(?>(?:{_PLAIN}|\\["\\/bfnrt])*)\\[^"\\/bfnrtu\x00-\x1f][^\x00-\x1f]*\Z', backslashes
        )
        for table in vars(self).values():
            if isinstance(table, np.ndarray):
                table.flags.writeable = False

    def starting(self, texts: Iterable[bytes]) -> Bitmask:
        """Returns the mask of the tokens with which any of the given texts starts."""
        return mask_of([token for text in texts for token in self.index.within(text)], len(self.any))


@lru_cache(maxsize=4)
def free_tokens(vocabulary: Vocabulary) -> FreeTokens:
    sources = "engine/values/rewriting/tokens.py", "grammar/vocabulary/tokens.py"
    entry = CacheEntry[FreeTokens]("masks", vocabulary.digest, sources, ["numpy", "regex"])
    tokens = entry.get(lambda: FreeTokens(vocabulary))
    tokens.index = retokenizer_for(vocabulary).index
    return tokens
