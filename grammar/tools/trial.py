"""Narrows a mask by trying tokens byte by byte, for a check that has no mask of its own."""

from bisect import bisect_left
from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

from formwork.grammar.protocols import Bitmask
from formwork.grammar.tools.translation import literal_tokens
from formwork.grammar.vocabulary import Vocabulary
from formwork.grammar.vocabulary.tokens import legal_tokens, mask_of

State = TypeVar("State")


def keep_viable(
    mask: Bitmask,
    vocabulary: Vocabulary,
    literal_too: bool,
    state: State,
    step: Callable[[State, bytes], State | None],
) -> None:
    """Removes from a token mask each token with a byte for which `step` gives None.

    Unless `literal_too`, tokens that can't be markup are kept untried. A prefix is tried once for all its
    tokens, so this is quick where few prefixes are viable.
    """
    tokens, pieces = _sorted_tokens(vocabulary, literal_too)
    viable: list[int] = []
    pending = [(state, 0, 0, len(tokens))]
    while pending:
        state, depth, start, end = pending.pop()
        while start < end:
            prefix = pieces[start][: depth + 1]
            if len(prefix) == depth:
                viable.append(tokens[start])
                start += 1
                continue
            stop = bisect_left(pieces, prefix + b"\xff" * 2, start, end)
            if (following := step(state, prefix[depth:])) is not None:
                pending.append((following, depth + 1, start, stop))
            start = stop
    kept = mask_of(viable, len(mask))
    mask &= kept if literal_too else kept | literal_tokens(vocabulary)


@lru_cache(maxsize=8)
def _sorted_tokens(vocabulary: Vocabulary, literal_too: bool) -> tuple[list[int], list[bytes]]:
    pieces = vocabulary.pieces
    chosen = range(vocabulary.size) if literal_too else legal_tokens(~literal_tokens(vocabulary))
    tokens = sorted(
        (token for token in chosen if token < vocabulary.size and pieces[token]), key=pieces.__getitem__
    )
    return tokens, [pieces[token] for token in tokens]
