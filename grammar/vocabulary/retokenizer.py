"""Tokenizes bytes that continue earlier tokens, as the model's tokenizer would."""

import codecs
from collections.abc import Sequence
from functools import lru_cache

from tokenizers import Tokenizer

from formwork.grammar.vocabulary import Vocabulary
from formwork.grammar.vocabulary.tokens import TokenIndex

CONTEXT_TOKENS = 3
CACHE_ENTRIES = 4096


class Retokenizer:
    """Encodes text that a grammar forces, as the model's tokenizer would.

    Never gives a special token: text that looks like one is spelled out.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.pieces = vocabulary.pieces
        self._special = vocabulary.special_tokens
        self._tokenizer = _spelling_out(vocabulary.tokenizer)
        # Of two tokens with the same bytes the later wins, as byte fallbacks come first.
        self._tokens = {
            piece: token for token, piece in enumerate(self.pieces) if piece and token not in self._special
        }
        self.index = TokenIndex(vocabulary)
        self._encode = lru_cache(CACHE_ENTRIES)(self._encode_after)
        self.split = lru_cache(CACHE_ENTRIES)(self._split)

    def token(self, piece: bytes) -> int | None:
        return self._tokens.get(piece)

    def covers(self, text: bytes) -> bool:
        """Whether the vocabulary has a token for every byte of a text."""
        return self._length(self.split(text)) == len(text)

    def fewest_tokens(self, text: bytes) -> tuple[int, ...]:
        """Returns the shorter of a text's usual and greedy tokenizations.

        The vocabulary must cover the text.
        """
        greedy, usual = self.split(text), self.encode((), text)
        return usual if len(usual) <= len(greedy) and self._length(usual) == len(text) else greedy

    def encode(self, before: Sequence[int], text: bytes) -> tuple[int, ...]:
        """Tokenizes `text` as it would follow `before`, up to a partial character or an unknown byte."""
        context = b"".join(
            b"\n" if token in self._special else self.pieces[token] for token in before[-CONTEXT_TOKENS:]
        )
        # Without any context, SentencePiece would put a space before the text.
        return self._encode(context or b"\n", text)

    def _length(self, tokens: Sequence[int]) -> int:
        return sum(len(self.pieces[token]) for token in tokens)

    def _encode_after(self, context: bytes, text: bytes) -> tuple[int, ...]:
        decoded, whole = codecs.utf_8_decode(context + text, "replace", False)
        rest = text[: max(whole - len(context), 0)]
        tokens: list[int] = []
        for token in reversed(self._tokenizer.encode(decoded, add_special_tokens=False).ids):
            piece = self.pieces[token]
            if not piece or token in self._special or not rest.endswith(piece):
                break
            tokens.append(token)
            rest = rest[: -len(piece)]
        # What is left shares a token with the context, or is text that the tokenizer would alter.
        head = self.split(rest)
        return (*head, *reversed(tokens)) if self.covers(rest) else head

    def _split(self, text: bytes) -> tuple[int, ...]:
        """Tokenizes a text greedily, longest token first, up to a byte that has no token."""
        tokens = []
        start = 0
        while start < len(text):
            ends = range(min(len(text), start + self.index.longest), start, -1)
            end = next((end for end in ends if text[start:end] in self._tokens), None)
            if end is None:
                break
            tokens.append(self._tokens[text[start:end]])
            start = end
        return tuple(tokens)


def _spelling_out(original: Tokenizer) -> Tokenizer:
    """Returns a copy of a tokenizer that encodes special tokens' spellings as plain text.

    The two share their model, a copy of which would take tens of megabytes.
    """
    tokenizer = Tokenizer(original.model)
    tokenizer.normalizer, tokenizer.pre_tokenizer = original.normalizer, original.pre_tokenizer
    # In order, since a token that the model lacks gets the next free id.
    tokenizer.add_tokens([token for _, token in sorted(original.get_added_tokens_decoder().items())])
    tokenizer.encode_special_tokens = True
    return tokenizer


@lru_cache(maxsize=4)
def retokenizer_for(vocabulary: Vocabulary) -> Retokenizer:
    """Returns a vocabulary's shared `Retokenizer`, whose tables are slow to build."""
    return Retokenizer(vocabulary)
