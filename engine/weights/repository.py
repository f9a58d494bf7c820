"""A model's files, in a folder or in a repository of the Hugging Face hub. This module needs no torch."""

import json
import re
from dataclasses import dataclass, replace
from functools import cached_property, partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self

from huggingface_hub import (
    constants,
    hf_hub_download,
    hf_hub_url,
    list_repo_files,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, RemoteEntryNotFoundError
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from formwork.caching import CacheEntry
from formwork.engine.errors import ModelRefused
from formwork.engine.weights.files import Unreadable

CONFIG = "config.json"
COMMIT = re.compile(r"[0-9a-f]{40}")
LFS_POINTER = b"version https://git-lfs"
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@dataclass(frozen=True)
class Repository:
    name: str
    """The repository's name: a folder's path, or an id on the hub."""
    revision: str | None = None

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_dir()

    @cached_property
    def listing(self) -> list[str]:
        """Returns the names of a model's files on the hub. Empty for a local folder."""
        if self.is_folder:
            return []
        ask = partial(list_repo_files, self.name, revision=self.revision)
        return self._saved_listing.get(ask) if COMMIT.fullmatch(self.revision or "") else ask()

    @property
    def _saved_listing(self) -> CacheEntry[list[str]]:
        """The cached list of a hub repository's files at one commit, which never changes."""
        return CacheEntry("listings", (constants.ENDPOINT, constants.HF_HUB_CACHE, self.name, self.revision))

    def has_at_hand(self, files: re.Pattern[str]) -> bool:
        """Whether all of a model's files that match a pattern are known to be downloaded, with no request."""
        listing = self._saved_listing.read()
        return listing is not None and all(map(self.at_hand, filter(files.fullmatch, listing)))

    def at_hand(self, file: str) -> Path | None:
        """Returns the path of a model's file if it is on this machine, without asking the hub."""
        if self.is_folder:
            return _unless_pointer(path) if (path := Path(self.name, file)).is_file() else None
        cached = try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(cached) if isinstance(cached, str) else None

    def fetch(self, file: str) -> Path:
        if self.is_folder:
            if path := self.at_hand(file):
                return path
            raise Unreadable(f"its file {file} is missing")
        try:
            return Path(hf_hub_download(self.name, file, revision=self.revision))
        except RemoteEntryNotFoundError:
            raise Unreadable(f"its file {file} is missing") from None

    def fetch_optional(self, file: str) -> Path | None:
        """Fetches a file that may be missing. It also returns None if the hub can't be asked for it."""
        if self.has_at_hand(re.compile(re.escape(file))):
            return self.at_hand(file)
        try:
            return self.fetch(file)
        except (Unreadable, EntryNotFoundError):
            return None
        except HfHubHTTPError as error:
            is_denied = error.response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
            if is_denied and self.at_hand(CONFIG):
                return None
            raise

    def read(self, file: str, start: int, size: int) -> bytes:
        """Downloads a byte range of a file on the hub. The result is shorter where the file ends."""
        url = hf_hub_url(self.name, file, revision=self.revision)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{start + size - 1}"}
        with get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
        ) as response:
            if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return b""
            hf_raise_for_status(response)
            # A proxy may ignore the range, and send the file from its start.
            position = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
            data = bytearray()
            for chunk in response.iter_bytes():
                data += chunk[max(start - position, 0) :]
                position += len(chunk)
                if len(data) >= size:
                    break
        return bytes(data[:size])

    def fetch_all(self, patterns: list[str]) -> Path:
        """Downloads a model's files that match the patterns, and returns their folder."""
        if self.is_folder:
            return Path(self.name)
        return Path(snapshot_download(self.name, revision=self.revision, allow_patterns=patterns))

    def pinned(self) -> Self:
        """Returns this hub repository pinned to its revision's present commit, so its files agree."""
        try:
            config = self.fetch(CONFIG)
        except Unreadable:
            has_gguf = any(file.endswith(".gguf") for file in self.listing)
            hint = f". For its GGUF files, add a quantization, as in {self.name}:Q4_K_M" if has_gguf else ""
            raise Unreadable(f"it has no {CONFIG}, so it holds no transformers model{hint}") from None
        return self if self.is_folder else replace(self, revision=config.parent.name)

    def weight_files(self) -> list[str]:
        """Returns the names of a model's safetensors or PyTorch weight files, without downloading them."""
        found = next(filter(self.at_hand, WEIGHT_FILES), None)
        if not (found := found or next((file for file in WEIGHT_FILES if file in self.listing), None)):
            raise Unreadable(f"it has no {WEIGHT_FILES[0]} (for GGUF, name the file, or REPO:QUANT)")
        if not found.endswith(".index.json"):
            return [found]
        return sorted(set(read_json(self.fetch(found))["weight_map"].values()))


def _unless_pointer(path: Path) -> Path:
    """Returns a file's path, or raises `Unreadable` if it is only a Git LFS pointer."""
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise Unreadable(f"{path.name} is only a Git LFS pointer. Run `git lfs pull` in its folder")
    return path


def open_repository(name: str, revision: str | None) -> Repository:
    """The repository of a model in transformers' layout, pinned to one commit."""
    path = Path(name).expanduser()
    if not path.exists() and (name.startswith(("/", ".", "~")) or path.suffix == ".gguf"):
        raise ModelRefused(f"There is no {'file' if path.suffix == '.gguf' else 'folder'} {name}.")
    if path.is_file():
        raise ModelRefused(f"{name} is a file, and not GGUF. Give the folder that holds {CONFIG}.")
    if path.is_dir() and not (path / CONFIG).exists():
        files = sorted(path.glob("*.gguf"))
        hint = f" For GGUF, name a file, such as {files[0]}." if files else ""
        if (path / "adapter_config.json").exists():
            hint = f" It holds an adapter: serve its base model, with --lora NAME={name}."
        raise ModelRefused(f"The folder {name} has no {CONFIG}, so it holds no transformers model.{hint}")
    check_revision(path, revision)
    return Repository(str(path) if name.startswith("~") else name, revision).pinned()


def check_revision(path: Path, revision: str | None) -> None:
    if revision and path.exists():
        raise Unreadable("--revision picks a revision on the hub, and this model is on the disk")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise Unreadable(f"its {path.name} is not a JSON object ({error})") from None
