"""The hidden folder beside a tuning run's output, in which it keeps its progress and builds its result."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeVar

from filelock import FileLock, Timeout
from pydantic import BaseModel

from formwork.server.extraction.records import ExtractionError
from formwork.server.manifest import MANIFEST
from formwork.server.tuned.head import WEIGHTS

Saved = TypeVar("Saved", bound=BaseModel)

_KEY = "key"
_EARLIER = "earlier"
_LOCK = "lock"


class Workspace:
    """The hidden folder of a tuning run.

    One run at a time holds it, within `with`. The output changes only in `publish`.
    """

    def __init__(self, output: Path, key: str) -> None:
        """Locates a tuning run's working folder.

        Progress saved under another `key`, a hash of the job, is dropped.
        """
        self._output = output.resolve()
        self._key = key
        self.path = self._output.with_name(f".{self._output.name}.tuning")
        self.result = self.path / "result"
        self.resumed = False
        if not self._output.parent.is_dir():
            raise ExtractionError(f"there is no folder {output.parent} for the output")
        if output.exists() and not (
            output.is_dir() and ((output / MANIFEST).exists() or not any(output.iterdir()))
        ):
            raise ExtractionError(
                f"{output} exists, and is not a folder that `tune` wrote: name another output"
            )
        self._lock = FileLock(self.path / _LOCK, timeout=0)

    def __enter__(self) -> "Workspace":
        self.path.mkdir(exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise ExtractionError(f"another run is tuning {self._output}") from None
        self._restore_earlier()
        self.resumed = (key := self.path / _KEY).exists() and key.read_text() == self._key
        for path in self.path.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif not self.resumed and path.name != _LOCK:
                path.unlink()
        with self.writing(_KEY) as file:
            file.write(self._key.encode())
        self.result.mkdir()
        return self

    def __exit__(self, *_: object) -> None:
        self._restore_earlier()
        self._lock.release()

    @contextmanager
    def writing(self, name: str) -> Iterator[BinaryIO]:
        """Opens a file in the tuning run's folder for an atomic write."""
        scratch = self.path / f"{name}.part"
        try:
            with scratch.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            scratch.replace(self.path / name)
        finally:
            scratch.unlink(missing_ok=True)

    def once(self, name: str, kind: type[Saved], make: Callable[[], Saved]) -> Saved:
        """Runs a stage of tuning and saves its result, or loads the result that an interrupted run saved."""
        if (path := self.path / name).exists():
            return kind.model_validate_json(path.read_bytes())
        made = make()
        with self.writing(name) as file:
            file.write(made.model_dump_json().encode())
        return made

    def publish(self) -> None:
        """Replaces the output folder by the newly tuned one. Files that the user keeps in it stay."""
        for path in self.result.iterdir():
            # safetensors writes files that only their owner can read.
            shutil.copymode(self.path / _KEY, path)
            with path.open("rb") as file:
                os.fsync(file.fileno())
        if self._output.exists():
            ours = {WEIGHTS, *(path.name for path in self.result.iterdir())}

            def replaced(folder: str, names: list[str]) -> set[str]:
                return ours if Path(folder) == self._output else set()

            shutil.copytree(self._output, self.result, symlinks=True, ignore=replaced, dirs_exist_ok=True)
            self._output.rename(self.path / _EARLIER)
        self.result.rename(self._output)
        shutil.rmtree(self.path)

    def _restore_earlier(self) -> None:
        """Moves the previous output folder back, if `publish` was interrupted between its two renames."""
        if (self.path / _EARLIER).exists() and not self._output.exists():
            (self.path / _EARLIER).rename(self._output)
