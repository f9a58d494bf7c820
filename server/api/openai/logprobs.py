"""Logprobs in Chat's shape. Completions' older shape is made from it."""

from collections.abc import Iterable

from formwork.engine.events import Logprobs
from formwork.grammar.vocabulary import Vocabulary
from formwork.server.body import Json
from formwork.server.updates import Piece

_FLOOR = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON can't hold."""


def token_logprobs(pieces: Iterable[Piece], vocabulary: Vocabulary) -> list[Json]:
    return [
        token_logprob(token.piece, token.logprobs, vocabulary)
        for token, channel, _ in pieces
        if token.logprobs and channel == "content"
    ]


def token_logprob(piece: bytes, logprobs: Logprobs, vocabulary: Vocabulary) -> Json:
    top = [_entry(vocabulary.pieces[other], value) for other, value in logprobs.top]
    return _entry(piece, logprobs.chosen) | {"top_logprobs": top}


def _entry(piece: bytes, logprob: float) -> Json:
    text = piece.decode(errors="backslashreplace")
    return {"token": text, "logprob": max(logprob, _FLOOR), "bytes": list(piece)}
