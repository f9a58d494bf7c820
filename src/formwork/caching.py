"""The cache folder, where Formwork keeps files that it can make again."""

import os
import pickle
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Generic, TypeVar

import xxhash

T = TypeVar("T")

PACKAGE = Path(__file__).parent
MAX_ENTRIES = 64
"""The most files of each kind in the disk cache. The least recently used are deleted first."""
CHECKSUM_BYTES = 16


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "formwork"


class CacheEntry(Generic[T]):
    """A value that is slow to compute, kept on disk for later starts.

    Its file is named by a digest of all that the value depends on: the `inputs`, by their `repr`; the
    package's files that match the `sources`; and the versions of the `libraries`. So it is never stale.
    A file that is damaged, or a folder that can't be written, only costs the time to compute it again.
    """

    def __init__(
        self, kind: str, inputs: object, sources: Iterable[str] = (), libraries: Iterable[str] = ()
    ) -> None:
        digest = xxhash.xxh3_128(repr((inputs, [*map(version, libraries)])).encode())
        for pattern in sources:
            for source in sorted(PACKAGE.glob(pattern)):
                digest.update(source.read_bytes())
        self._path = cache_folder() / kind / digest.hexdigest()

    def get(self, compute: Callable[[], T]) -> T:
        if (value := self.read()) is None:
            self.write(value := compute())
        return value

    def read(self) -> T | None:
        try:
            data = self._path.read_bytes()
        except OSError:
            return None
        checksum, body = data[:CHECKSUM_BYTES], data[CHECKSUM_BYTES:]
        if checksum != xxhash.xxh3_128_digest(body):
            return None
        with suppress(OSError):
            os.utime(self._path)
        # The folder is trusted as the package is: the kernels' machine code is loaded from it too.
        return pickle.loads(body)

    def write(self, value: T) -> None:
        body, folder = pickle.dumps(value, protocol=5), self._path.parent
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            # Replicas may start together.
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as draft:
                draft.write(xxhash.xxh3_128_digest(body) + body)
            Path(draft.name).replace(self._path)
            for old in sorted(folder.iterdir(), key=lambda path: path.stat().st_mtime)[:-MAX_ENTRIES]:
                old.unlink()
