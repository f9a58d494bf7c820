"""A model's tokens as bytes."""

from collections.abc import Iterable
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import llguidance
import numpy as np
import xxhash
from tokenizers import Tokenizer

from formwork.caching import CacheEntry
from formwork.grammar.protocols import Bitmask


class Vocabulary:
    """A model's tokens, with the bytes of each.

    Tables are built on first use, so a server that sees no constraint pays for none.
    """

    def __init__(self, tokenizer: Tokenizer, size: int, stop_tokens: Iterable[int]) -> None:
        self.tokenizer = tokenizer
        self.size = size
        """The width of the model's logits, which padding can make larger than the tokenizer's."""
        self.stop_tokens = tuple(stop_tokens)
        self.mask_words = (size + 31) // 32

    @cached_property
    def special_tokens(self) -> frozenset[int]:
        added = self.tokenizer.get_added_tokens_decoder()
        return frozenset(token for token, entry in added.items() if entry.special) | set(self.stop_tokens)

    @cached_property
    def digest(self) -> bytes:
        """A hash of the vocabulary, which keys the disk cache of its slow-to-build tables."""
        state = f"{self.size} {self.stop_tokens} {version('llguidance')} {self.tokenizer.to_str()}"
        return xxhash.xxh3_128_digest(Path(__file__).read_bytes() + state.encode())

    @cached_property
    def pieces(self) -> list[bytes]:
        """Each token's bytes. A special token has its spelling, and a padding id has none."""
        return CacheEntry[list[bytes]]("pieces", self.digest).get(self._decode_tokens)

    def _decode_tokens(self) -> list[bytes]:
        known = self.tokenizer.get_vocab_size()
        table = llguidance.LLTokenizer(self.tokenizer.to_str(), eos_token=self.stop_tokens[0])
        pieces = [table.decode_bytes([token]) if token < known else b"" for token in range(self.size)]
        for token, entry in self.tokenizer.get_added_tokens_decoder().items():
            if token < self.size:
                pieces[token] = entry.content.encode()
        return pieces

    def text_of(self, tokens: Iterable[int]) -> bytes:
        return b"".join(map(self.pieces.__getitem__, tokens))

    def empty_mask(self) -> Bitmask:
        return np.zeros(self.mask_words, np.int32)
