"""A bounded memory of recent responses and their items."""

import secrets
import threading
from copy import copy
from typing import NamedTuple, Self

from cachetools import LRUCache

from formwork.server import limits

_ENTRY_OVERHEAD = 400


class Stored(NamedTuple):
    """A stored response or item. It is kept as JSON, so that its size is exact."""

    items: bytes
    """The JSON of the Responses items that a stored id stands for: one item, or a whole conversation."""
    response: bytes = b""

    @property
    def size(self) -> int:
        return len(self.items) + len(self.response) + _ENTRY_OVERHEAD


class Store:
    """The server's memory of recent responses.

    Any thread may use it. What was least recently used is dropped first.
    """

    def __init__(self, instance: str = "", capacity: int = limits.STORED_BYTES) -> None:
        self._instance = instance
        self._entries: LRUCache[tuple[str, str], Stored] = LRUCache(
            capacity, getsizeof=lambda entry: entry.size
        )
        self._lock = threading.Lock()
        self._tenant = ""

    def of(self, tenant: str) -> Self:
        """Returns a view of the store that has only this tenant's entries. All views share the capacity."""
        view = copy(self)
        view._tenant = tenant
        return view

    def new_id(self, prefix: str) -> str:
        """Makes an id for a stored response or item.

        The id can't be guessed. It names this server, so that a cluster's router can find the replica.
        """
        return "_".join(filter(None, (prefix, self._instance, secrets.token_hex(16))))

    def put(self, key: str, entry: Stored) -> None:
        """Stores an entry, unless it is larger than the whole store."""
        if entry.size <= self._entries.maxsize:
            with self._lock:
                self._entries[self._tenant, key] = entry

    def get(self, key: str) -> Stored | None:
        with self._lock:
            return self._entries.get((self._tenant, key))

    def delete(self, key: str) -> None:
        with self._lock:
            self._entries.pop((self._tenant, key), None)
