"""A digest of the bytes of a model's weights and config. This module needs no torch.

It is the same wherever the files lie, and in every release: saved records are keyed by it.
"""

import hashlib
import re
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from huggingface_hub import get_hf_file_metadata, hf_hub_url

from formwork.caching import cache_folder
from formwork.engine.weights.files import refusing
from formwork.engine.weights.locating import find_files, is_gguf
from formwork.engine.weights.repository import CONFIG, Repository, open_repository

SHA256 = re.compile(r"[0-9a-f]{64}")
TIMESTAMP_SECONDS = 2
"""The coarsest step of a file system's clock. A second write within it may not move a file's times."""
READERS = 8


def fingerprint_model(name: str, revision: str | None = None) -> str:
    """The fingerprint of `--model` and `--revision`. No weights are downloaded. Raises `ModelRefused`."""
    with refusing(name):
        if is_gguf(name):
            return fingerprint_files(*find_files(name, revision))
        repository = open_repository(name, revision)
        return fingerprint_files(repository, [CONFIG, *repository.weight_files()])


def fingerprint_files(repository: Repository, files: Iterable[str]) -> str:
    with ThreadPoolExecutor(READERS) as pool:
        digests = pool.map(partial(_digest, repository), files)
        return hashlib.sha256(" ".join(digests).encode()).hexdigest()


def _digest(repository: Repository, file: str) -> str:
    if not repository.is_folder and not repository.at_hand(file):
        # The hub's tag of a large file is its SHA-256.
        url = hf_hub_url(repository.name, file, revision=repository.revision)
        if SHA256.fullmatch(tag := get_hf_file_metadata(url).etag or ""):
            return tag
    return _digest_on_disk(repository.at_hand(file) or repository.fetch(file))


def _digest_on_disk(path: Path) -> str:
    """Returns a file's SHA-256. It is cached under the file's inode and change time, and so read once."""
    status = path.stat()
    state = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    note = (
        cache_folder() / "digests" / hashlib.sha256(repr((path.resolve(), state)).encode()).hexdigest()[:32]
    )
    with suppress(OSError, ValueError):
        if SHA256.fullmatch(known := note.read_text()):
            return known
    is_settled = time.time() - status.st_ctime > TIMESTAMP_SECONDS
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if is_settled:
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(digest)
    return digest
