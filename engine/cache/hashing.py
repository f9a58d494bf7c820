"""The hashes that identify a sequence's full KV blocks in the prefix cache."""

from array import array
from collections.abc import Sequence
from copy import copy
from hashlib import blake2b
from typing import Self

from formwork.engine.images import ImageSpan


class BlockHashes:
    """A sequence's hashes for the prefix cache. A block's hash covers all that its contents depend on.

    That is every token up to its end, and the extra keys: the cache salt, the adapter and the images.
    A block that ends past the first `shared_tokens` also covers the user.
    """

    def __init__(
        self,
        block_size: int,
        salt: str,
        adapter: int | None,
        images: Sequence[ImageSpan],
        user: str = "",
        shared_tokens: int = 0,
    ) -> None:
        self._block_size = block_size
        self._images = images
        self._root = _digest(f"{adapter} {salt}".encode(errors="surrogatepass"))
        self._user = _digest(f"user {user}".encode(errors="surrogatepass")) if user else b""
        self._shared_tokens = shared_tokens
        self._hashes: list[bytes] = []

    def fork(self) -> Self:
        child = copy(self)
        child._hashes = self._hashes.copy()
        return child

    def up_to(self, tokens: list[int], length: int) -> list[bytes]:
        """Returns the prefix cache's hashes for the full blocks of `tokens[:length]`, which are final."""
        size = self._block_size
        for start in range(len(self._hashes) * size, length - size + 1, size):
            parts = [
                self._hashes[-1] if self._hashes else self._root,
                array("i", tokens[start : start + size]),
                self._user if start + size > self._shared_tokens else b"",
            ]
            parts += [span.digest for span in self._images if span.overlaps(start, start + size)]
            self._hashes.append(_digest(b"".join(map(bytes, parts))))
        return self._hashes[: length // size]


def _digest(content: bytes) -> bytes:
    return blake2b(content, digest_size=16).digest()
