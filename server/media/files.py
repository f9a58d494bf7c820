"""The files that a request holds: decoded here, and read in worker processes. Nothing is ever fetched."""

import asyncio
import hashlib
import math
import mimetypes
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

from cachetools import TLRUCache

from formwork.engine.errors import Overloaded
from formwork.engine.models.memory import return_freed_memory
from formwork.server.documents.content import Content, DocumentError
from formwork.server.documents.kinds import KINDS
from formwork.server.documents.options import IN_REQUESTS
from formwork.server.documents.reader import Reader
from formwork.server.errors import ApiError
from formwork.server.media import limits
from formwork.server.media.inline import from_base64

_ENTRY_OVERHEAD = 1000
_FAILURE_SECONDS = 300
_TRIM_BYTES = 4 << 20
"""How many bytes of files are read between two returns of freed memory to the system."""
_LINK = re.compile(r"\w{1,10}://")


@dataclass(frozen=True, eq=False)
class InlineFile:
    name: str
    """The file's name as the request gives it. It may be empty."""
    data: str
    """The file's content in base64, bare or in a data URL."""
    context: str = ""
    """The note that a request gives with an attached file, which the model reads beside it."""


Reading = Content | str
"""The result of reading a request's file: its content, or a sentence that says why it can't be read."""


class FileReader:
    """Reads files for all requests. It keeps recent results, since a conversation resends its files."""

    def __init__(self, vision: bool) -> None:
        """Creates the reader of requests' files. `vision` says whether the model takes images."""
        self._options = replace(IN_REQUESTS, vision=vision)
        self._reader = Reader(limits.READERS)
        self._recent: TLRUCache[tuple[Hashable, str, bytes], Reading] = TLRUCache(
            limits.CACHED_BYTES, _expiry, getsizeof=size_of
        )
        self._requests = self._untrimmed = 0

    async def read(
        self, files: Sequence[InlineFile], owner: Hashable, field: str
    ) -> dict[InlineFile, Reading]:
        """Reads a request's files.

        A result is reused only for the same `owner`, so timing reveals nothing.
        """
        if len(files) > limits.FILES:
            raise ApiError(f"The request has {len(files)} files, and the limit is {limits.FILES}.", field)
        if self._requests >= limits.REQUESTS_WITH_FILES:
            raise Overloaded(f"{self._requests} requests with files are waiting already. Try again shortly.")
        self._requests += 1
        try:
            readings, size = {}, 0
            # One at a time, so that a request with many files takes turns with the others.
            for file in files:
                readings[file] = await self._read(file, owner)
                if (size := size + size_of(readings[file])) > limits.READ_BYTES:
                    message = (
                        f"The files hold more than the limit of {limits.READ_BYTES >> 20} MiB once read."
                    )
                    raise ApiError(message, field)
            return readings
        finally:
            self._requests -= 1

    def close(self) -> None:
        self._reader.close()

    async def _read(self, file: InlineFile, owner: Hashable) -> Reading:
        if _LINK.match(file.data):
            return "It was sent as a link, and no URL is fetched. Send it as base64."
        try:
            suffix, data, digest = await asyncio.to_thread(_decode, file)
        except ValueError:
            return "It is not valid base64."
        key = owner, suffix, digest
        if (reading := self._recent.get(key)) is None:
            try:
                content = await self._reader.read(f"file{suffix}", data, self._options)
                reading = content if content.text.strip() or content.images else "It has no text."
            except DocumentError as error:
                reading = str(error)
            if size_of(reading) <= self._recent.maxsize:
                self._recent[key] = reading
            self._untrimmed += len(data)
            if self._untrimmed > _TRIM_BYTES:
                # Texts of many sizes come and go, and the holes that they leave in the heap stay resident.
                self._untrimmed = 0
                await asyncio.to_thread(return_freed_memory)
        return reading


def _decode(file: InlineFile) -> tuple[str, bytes, bytes]:
    """The file's extension, its bytes and their hash. The media type stands in for an unknown extension."""
    header, _, text = file.data.strip().rpartition(",")
    header = header.lower()
    if header and not (header.startswith("data:") and header.endswith(";base64")):
        raise ValueError(header)
    suffix = PurePath(file.name).suffix.lower()[:20]
    if suffix not in KINDS:
        by_type = mimetypes.guess_extension(header.removeprefix("data:").partition(";")[0])
        suffix = by_type if by_type in KINDS else suffix
    data = from_base64(text)
    return suffix, data, hashlib.sha256(data).digest()


def _expiry(_: object, reading: Reading, now: float) -> float:
    """Returns when a file's cached content expires. Only failures do, since a busy machine may cause them."""
    return now + _FAILURE_SECONDS if isinstance(reading, str) else math.inf


def size_of(reading: Reading) -> int:
    return _ENTRY_OVERHEAD + (len(reading) if isinstance(reading, str) else reading.size)
