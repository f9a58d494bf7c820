"""Finds a GGUF model's files from its name: a path, REPO:QUANT or REPO:FILE.gguf. It needs no torch."""

import re
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from formwork.engine.weights.files import Unreadable
from formwork.engine.weights.repository import Repository, check_revision

MAGIC = b"GGUF"
PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
NOT_A_MODEL = re.compile(r"mmproj|imatrix|(^|/)(mtp|eagle3|dflash)-")
ON_THE_HUB = re.compile(r"(?:(?:hf|huggingface)\.co/)?(\w[\w.-]*(?:/[\w.-]+)?):(.+)")
"""Matches the name of a GGUF model on the hub, with the host that Ollama puts in front or not."""


def is_gguf(name: str) -> bool:
    path = Path(name).expanduser()
    if not path.is_file():
        return bool(ON_THE_HUB.fullmatch(name)) and not path.exists()
    # Ollama's files have no suffix.
    with path.open("rb") as file:
        return path.suffix == ".gguf" or file.read(len(MAGIC)) == MAGIC


def locate(name: str, revision: str | None = None) -> list[Path]:
    """Returns the paths of a GGUF model's files in order, downloading those that are not cached."""
    repository, files = find_files(name, revision)
    return [repository.at_hand(file) or repository.fetch(file) for file in files]


def find_files(name: str, revision: str | None = None) -> tuple[Repository, list[str]]:
    """Returns a GGUF model's repository, and the names of its files in order. Nothing is downloaded."""
    path = Path(name).expanduser()
    if path.is_file() or not (match := ON_THE_HUB.fullmatch(name)):
        check_revision(path, revision)
        folder, parts = Repository(str(path.parent)), _parts(path.name)
        if missing := [part for part in parts if not folder.at_hand(part)]:
            raise Unreadable(f"its part {missing[0]} is missing")
        return folder, parts
    if "/" not in match[1]:  # A URL, a Windows path, or a name in Ollama's own library.
        raise Unreadable("there is no such file, and a name on the hub is ORGANIZATION/MODEL[:QUANT]")
    repository, wanted = Repository(match[1], revision), match[2]
    # A later start needs no network, and stays on the revision that it has.
    cached = _choose(_cached_files(repository), wanted)
    if cached and all(map(repository.at_hand, cached)):
        return repository, cached
    if not (parts := _choose(repository.listing, wanted)):
        models = sorted({PART.sub("", Path(file).name) for file in _models(repository.listing)})
        raise Unreadable(f"none of its GGUF files is {wanted} (it has {', '.join(models) or 'none'})")
    return repository, parts


def locate_projectors(repository: Repository, model: str) -> list[Path]:
    """The `mmproj` files beside a model's file, in order of preference. The hub is asked for only one."""
    if repository.is_folder:
        folder = Path(repository.name)
        return [folder / file for file in _projectors([path.name for path in folder.iterdir()])]
    files = _projectors(_cached_files(repository)) or _projectors(repository.listing)
    files = [file for file in files if Path(file).parent == Path(model).parent] or files
    return [repository.at_hand(file) or repository.fetch(file) for file in files[:1]]


def _projectors(files: list[str]) -> list[str]:
    """Sorts the `mmproj` files by preference: 16 bits, then 32, and then the quantized ones."""
    projectors = [file for file in files if file.endswith(".gguf") and "mmproj" in file.lower()]
    return sorted(projectors, key=lambda file: ("f16" not in file.lower(), "f32" not in file.lower(), file))


def _cached_files(repository: Repository) -> list[str]:
    try:
        folder = Path(
            snapshot_download(
                repository.name, revision=repository.revision, allow_patterns=[], local_files_only=True
            )
        )
    except LocalEntryNotFoundError:
        return []
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf")]


def _choose(files: list[str], wanted: str) -> list[str]:
    """Picks the GGUF file that has `wanted` as its name or as a whole word of it: F16 isn't BF16."""
    if wanted.endswith(".gguf"):
        matches = [file for file in files if f"/{file}".endswith(f"/{wanted}")]
    else:
        word = re.compile(rf"(^|[-./]|_(?=[a-z]+\d)){re.escape(wanted)}[-.]", re.IGNORECASE)
        matches = [file for file in _models(files) if word.search(file)]
    return _parts(min(matches, key=lambda file: (len(file), file))) if matches else []


def _models(files: list[str]) -> list[str]:
    return [file for file in files if file.endswith(".gguf") and not NOT_A_MODEL.search(file)]


def _parts(file: str) -> list[str]:
    if not (match := PART.search(file)):
        return [file]
    return [f"{file[: match.start()]}-{part:05}-of-{match[1]}.gguf" for part in range(1, int(match[1]) + 1)]
