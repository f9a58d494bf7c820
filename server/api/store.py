"""A bounded memory of recent responses, for `previous_response_id` and `item_reference`."""

import secrets
import threading
from collections import OrderedDict

from pydantic_core import to_json

from formwork.server import limits
from formwork.server.body import Json
from formwork.server.errors import ApiError

_ENTRY_OVERHEAD = 300


class Store:
    """Lists of items by id, the oldest dropped first. They are kept as JSON, so their size is exact."""

    def __init__(self, instance: str = "", capacity: int = limits.STORED_BYTES) -> None:
        self._instance = instance
        self._capacity = capacity
        self._entries: OrderedDict[str, bytes] = OrderedDict()
        self._size = 0
        self._writing = threading.Lock()

    def new_id(self, prefix: str) -> str:
        """It can't be guessed, and it names this instance, so that a router can find its way back."""
        return "_".join(filter(None, (prefix, self._instance, secrets.token_hex(16))))

    def put(self, key: str, items: list[Json]) -> None:
        entry = to_json(items)
        with self._writing:
            self._entries[key] = entry
            self._size += len(entry) + _ENTRY_OVERHEAD
            while self._size > self._capacity:
                self._size -= len(self._entries.popitem(last=False)[1]) + _ENTRY_OVERHEAD

    def get(self, key: str, field: str) -> bytes:
        entry = self._entries.get(key)
        if entry is None:
            raise ApiError(
                f"`{field}`: `{key[:100]}` is not known. Only recent responses are kept, in memory. "
                "Send the whole conversation instead; in the AI SDK, set `store: false`.",
                field,
                code="not_stored",
            )
        return entry
