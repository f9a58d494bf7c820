"""Logprobs in Chat's shape. Completions' older shape is made from it."""

from formwork.grammar.vocabulary import Vocabulary
from formwork.server.body import Json
from formwork.server.updates import Piece

_FLOOR = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON can't hold."""


def token_logprobs(pieces: list[Piece], vocabulary: Vocabulary) -> list[Json]:
    return [
        _entry(token.piece, token.logprobs.chosen)
        | {"top_logprobs": [_entry(vocabulary.pieces[other], value) for other, value in token.logprobs.top]}
        for token, channel, _ in pieces
        if token.logprobs and channel == "content"
    ]


def _entry(piece: bytes, logprob: float) -> Json:
    text = piece.decode(errors="backslashreplace")
    return {"token": text, "logprob": max(logprob, _FLOOR), "bytes": list(piece)}
