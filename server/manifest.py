"""`formwork.json`, the file that makes a PEFT adapter's folder a tuned one. docs/tuning.md has its format."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from formwork.engine.errors import ModelRefused

MANIFEST = "formwork.json"
FORMAT = 1


class Calibration(BaseModel):
    """A logistic model that turns a value's signals into its chance of being right."""

    bias: float
    weights: dict[str, float]
    threshold: float | None = None
    """The lowest confidence at which a value needs no review. None if no threshold could be certified."""

    def confidence(self, signals: Mapping[str, float]) -> float:
        score = self.bias + sum(self.weights.get(name, 0) * value for name, value in signals.items())
        return round(0.5 + math.tanh(score / 2) / 2, 4)

    def needs_review(self, confidence: float) -> bool:
        return self.threshold is None or confidence < self.threshold


class Head(BaseModel):
    """A linear classifier over a sentence encoder, which answers in place of the adapter."""

    encoder: str
    revision: str | None
    answers: list[Any]
    """The reply that each class of the classifier stands for, in the order of its weights' rows."""


class Manifest(BaseModel):
    """What a tuned folder says beyond its adapter: the base model, the task and the calibration."""

    format: int = FORMAT
    model: str
    revision: str | None = None
    record_schema: dict[str, Any]
    instructions: str | None = None
    prompt: str
    """The system message that the tuned adapter was trained with."""
    locale: str | None = None
    head: Head | None = None
    precision: float
    values: Calibration | None = None
    nulls: Calibration | None = None
    digests: dict[str, str] = {}
    """The SHA-256 of each file of weights, by its name."""
    training: dict[str, int] = {}
    """The training run's seed and its numbers of steps and rows. They are only for information."""

    def check_weights(self, folder: Path) -> None:
        """Hashes a tuned folder's weights, and raises `ModelRefused` if they are not as `tune` wrote them."""
        try:
            found = weight_digests(folder)
        except OSError as error:
            raise ModelRefused(f"{folder} can't be read: {error}.") from None
        for name, digest in self.digests.items():
            if found.get(name) != digest:
                raise ModelRefused(f"{folder / name} is not as `tune` wrote it: copy the folder again.")

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_text(self.model_dump_json(indent=2), encoding="utf-8")


def weight_digests(folder: Path) -> dict[str, str]:
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.glob("*.safetensors")}


class _Versioned(BaseModel):
    format: int


def read_manifest(folder: str | Path) -> Manifest | None:
    """Reads a tuned folder's `formwork.json`, or returns None if there is none.

    Raises `ModelRefused` if the file is damaged or from a later release.
    """
    if not (path := Path(folder).expanduser() / MANIFEST).is_file():
        return None
    try:
        text = path.read_text(encoding="utf-8-sig")
        if _Versioned.model_validate_json(text).format > FORMAT:
            raise ModelRefused(f"{folder} was tuned by a later release of Formwork: upgrade.")
        return Manifest.model_validate_json(text)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        raise ModelRefused(f"{path} is damaged: {'.'.join(map(str, error['loc']))} {error['msg']}.") from None
    except (OSError, UnicodeError) as error:
        raise ModelRefused(f"{path} can't be read: {error}.") from None


def require_manifest(folder: str | Path) -> Manifest:
    if (manifest := read_manifest(folder)) is None:
        raise ModelRefused(f"{folder} is not a folder that `formwork tune` wrote: it has no {MANIFEST}.")
    return manifest


def checked_manifests(adapters: Iterable[str]) -> list[Manifest]:
    """Returns the manifests of those adapters that are tuned folders, after hashing their weights."""
    manifests = {path: manifest for path in adapters if (manifest := read_manifest(path))}
    for path, manifest in manifests.items():
        manifest.check_weights(Path(path).expanduser())
    return list(manifests.values())
