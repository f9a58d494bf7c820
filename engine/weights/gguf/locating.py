"""From a GGUF model's name to its files: one file, the parts of a split one, or REPO:QUANT."""

import re
from pathlib import Path

from huggingface_hub import hf_hub_download, list_repo_files, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from formwork.engine.weights.files import Unreadable
from formwork.engine.weights.gguf.header import MAGIC

PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
NOT_A_MODEL = re.compile(r"mmproj|imatrix|(^|/)(mtp|eagle3|dflash)-")


def is_gguf(name: str) -> bool:
    path = Path(name).expanduser()
    if not path.is_file():
        return ":" in name and not path.exists()
    # Ollama's files have no suffix.
    with path.open("rb") as file:
        return path.suffix == ".gguf" or file.read(len(MAGIC)) == MAGIC


def locate(name: str) -> list[Path]:
    """The model's files in order. What the hub's cache lacks is downloaded."""
    if (path := Path(name).expanduser()).is_file():
        paths = [path.with_name(part) for part in _parts(path.name)]
        if missing := [part.name for part in paths if not part.is_file()]:
            raise Unreadable(f"its part {missing[0]} is missing")
        return paths
    repository, _, quantization = name.rpartition(":")
    if cached := _cached(repository, quantization):
        return cached
    files = list_repo_files(repository)
    if not (parts := _choose(files, quantization)):
        models = ", ".join(sorted({PART.sub("", Path(file).name) for file in _models(files)})) or "none"
        raise Unreadable(f"none of its GGUF files is {quantization} (it has {models})")
    return [Path(hf_hub_download(repository, part)) for part in parts]


def _cached(repository: str, quantization: str) -> list[Path]:
    """A later start needs no network, and stays on the revision that it has."""
    try:
        folder = Path(snapshot_download(repository, allow_patterns=[], local_files_only=True))
    except LocalEntryNotFoundError:
        return []
    files = [path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf")]
    parts = _choose(files, quantization)
    return [folder / part for part in parts] if set(parts) <= set(files) else []


def _choose(files: list[str], quantization: str) -> list[str]:
    """The tag is a whole word of the name, so that F16 isn't BF16 and Q4_K isn't Q4_K_M."""
    word = re.compile(rf"(^|[-./]){re.escape(quantization)}[-.]", re.IGNORECASE)
    matches = [file for file in _models(files) if word.search(file)]
    return _parts(min(matches, key=lambda file: (len(file), file))) if matches else []


def _models(files: list[str]) -> list[str]:
    return [file for file in files if file.endswith(".gguf") and not NOT_A_MODEL.search(file)]


def _parts(file: str) -> list[str]:
    if not (match := PART.search(file)):
        return [file]
    return [f"{file[: match.start()]}-{part:05}-of-{match[1]}.gguf" for part in range(1, int(match[1]) + 1)]
