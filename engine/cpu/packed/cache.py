"""Keeps a model's packed matrices in one file, which later starts map into memory.

The file is the matrices, then an index in JSON, then the index's offset, then a checksum of all that. It
gets its name only when it is whole, and is checked in full before any of it is used.
"""

import fcntl
import hashlib
import json
import logging
import mmap
import os
import struct
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import transformers
import xxhash

from formwork.caching import cache_folder
from formwork.engine.cpu.arena import ALIGNMENT, prefer_huge_pages

logger = logging.getLogger(__name__)

OFFSET = struct.Struct("<Q")
ENGINE = Path(__file__).parents[2]
SOURCES = (
    "cpu/packed/*.py",
    "cpu/kernels/quant_*.h",
    "cpu/kernels/linear_api.h",
    "families/**/*.py",
    "weights/**/*.py",
)
"""The source files that decide what a packed matrix holds. A change to them invalidates the cache."""


class WeightCache:
    """The file on disk that holds one model's packed matrices.

    The folder's files together stay within `limit` bytes. The least recently used go first.
    """

    def __init__(self, key: str, limit: int) -> None:
        digest = hashlib.sha256(f"{key} {transformers.__version__}".encode())
        for source in sorted(path for pattern in SOURCES for path in ENGINE.glob(pattern)):
            digest.update(source.read_bytes())
        self._path, self._limit = cache_folder() / "weights" / f"{digest.hexdigest()[:32]}.packed", limit
        self._index: dict[str, Any] = {}
        self._draft: IO[bytes] | None = None
        self._checksum = xxhash.xxh3_64()
        _remove_abandoned_drafts(self._path.parent)
        self._memory = self._map()
        self._is_writing = self._memory is None

    @property
    def is_mapped(self) -> bool:
        return self._memory is not None

    def get(self, name: str) -> tuple[np.ndarray, Any] | None:
        """Returns the bytes and the layout of a packed matrix in the weight cache, by name, or None."""
        if self._memory is None or name not in self._index:
            return None
        offset, size, description = self._index[name]
        return np.frombuffer(self._memory, np.uint8, size, offset), description

    def put(self, name: str, data: np.ndarray, description: Any) -> None:
        offset = self._append(data.data, bytes(-len(data) % ALIGNMENT))
        if offset is not None:
            self._index[name] = offset, len(data), description

    def commit(self) -> None:
        offset = self._append(json.dumps(self._index).encode())
        if offset is None:
            return
        self._append(OFFSET.pack(offset))
        self._append(self._checksum.digest(), is_last=True)

    def _map(self) -> mmap.mmap | None:
        try:
            with self._path.open("rb") as file:
                memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except (OSError, ValueError):
            return None
        prefer_huge_pages(memory)
        body = memoryview(memory)[: -self._checksum.digest_size]
        if xxhash.xxh3_64_digest(body) != memory[len(body) :]:
            logger.warning("%s is damaged, so the weights are packed again", self._path)
            return None
        (offset,) = OFFSET.unpack(body[-OFFSET.size :])
        self._index = json.loads(bytes(body[offset : -OFFSET.size]))
        with suppress(OSError):
            os.utime(self._path)
        return memory

    def _append(self, *parts: bytes | memoryview, is_last: bool = False) -> int | None:
        """Appends bytes to the weight cache's file. Returns their offset, or None if it is not written."""
        if not self._is_writing:
            return None
        try:
            if self._draft is None:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._draft = tempfile.NamedTemporaryFile(dir=self._path.parent, suffix=".draft")  # noqa: SIM115
                with suppress(OSError):  # Not every network file system has locks.
                    fcntl.flock(self._draft, fcntl.LOCK_EX)
            offset = self._draft.tell()
            if offset + sum(map(len, parts)) > self._limit:
                raise OSError(f"they take more than the cache's {self._limit / 1e9:g} GB")
            for part in parts:
                self._draft.write(part)
                self._checksum.update(part)
            if is_last:
                self._publish(self._draft)
        except OSError as error:
            logger.warning("The packed weights are not cached: %s", error)
            self._stop_writing()
            return None
        return offset

    def _publish(self, draft: IO[bytes]) -> None:
        draft.flush()
        self._path.unlink(missing_ok=True)
        # Another replica may have been quicker.
        with suppress(FileExistsError):
            self._path.hardlink_to(draft.name)
        self._stop_writing()
        self._evict()

    def _stop_writing(self) -> None:
        self._is_writing = False
        if self._draft is not None:
            with suppress(OSError):
                self._draft.close()

    def _evict(self) -> None:
        """Deletes the oldest cache files past the limit. A server that has mapped one keeps it."""
        files = []
        for path in self._path.parent.iterdir():
            with suppress(FileNotFoundError):
                status = path.stat()
                files.append((path == self._path, status.st_mtime, status.st_size, path))
        total = 0
        for *_, size, path in sorted(files, reverse=True):
            total += size
            if total > self._limit:
                path.unlink(missing_ok=True)


def _remove_abandoned_drafts(folder: Path) -> None:
    """Deletes half-written cache files whose writer has gone, as shown by their free lock."""
    for path in folder.glob("*.draft"):
        with suppress(OSError), path.open("r+b") as draft:
            fcntl.flock(draft, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
