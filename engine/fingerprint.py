"""A digest of all that decides an engine's replies: its weights, adapters, template and settings."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from formwork.engine.errors import ModelRefused
from formwork.engine.options import EngineOptions
from formwork.engine.weights.files import refusing
from formwork.engine.weights.fingerprint import fingerprint_files, fingerprint_model
from formwork.engine.weights.locating import is_gguf
from formwork.engine.weights.repository import Repository, open_repository

_CHANGE_REPLIES = ("dtype", "quantize", "kv_cache_dtype", "generation_config", "repair")
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "formwork.json")
_BESIDE_WEIGHTS = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json")


def reply_settings(options: EngineOptions) -> dict[str, Any]:
    """Returns the engine's options that affect replies and are not at their defaults."""
    return options.model_dump(include=set(_CHANGE_REPLIES), exclude_defaults=True)


def reply_fingerprint(options: EngineOptions) -> str:
    """Hashes all that decides an engine's replies, without loading the model. Raises `ModelRefused`.

    The hash is the same wherever the files lie.
    """
    adapters = {}
    for name, path in options.adapters.items():
        with refusing(path):
            folder = Repository(path)
            adapters[name] = fingerprint_files(folder, filter(folder.fetch_optional, _ADAPTER_FILES))
    with refusing(str(options.chat_template)):
        template = options.chat_template and Path(options.chat_template).read_bytes().hex()
    described = [
        fingerprint_model(options.model, options.revision),
        _projector(options) if is_gguf(options.model) else _files_beside_weights(options),
        adapters,
        template,
        reply_settings(options),
    ]
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:32]


def _files_beside_weights(options: EngineOptions) -> str:
    with refusing(options.model):
        repository = open_repository(options.model, options.revision)
        return fingerprint_files(repository, filter(repository.fetch_optional, _BESIDE_WEIGHTS))


def _projector(options: EngineOptions) -> str | None:
    """Returns the digest of a GGUF model's vision file (`mmproj`), or None if none can be chosen."""
    from formwork.engine.weights.gguf.checkpoint import GgufCheckpoint  # It imports torch.

    with suppress(ModelRefused), refusing(options.model):
        if path := GgufCheckpoint(options.model, options.revision).find_projector():
            return fingerprint_files(Repository(str(path.parent)), [path.name])
    return None
