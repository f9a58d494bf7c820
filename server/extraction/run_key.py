"""Computes the key under which records are saved: from the task, the weights and the model's settings."""

import json

from formwork.engine.fingerprint import reply_fingerprint, reply_settings
from formwork.server.extraction.clients import Server
from formwork.server.extraction.extractor import Task
from formwork.server.extraction.output.saved import RunKey
from formwork.server.settings import EngineSettings

_IN_VERSION_1 = ("model", "dtype", "quantize", "lora", "chat_template", "generation_config")
_UNKNOWN_TO_VERSION_1 = {"repair", "kv_cache_dtype"}


def run_key(task: Task, settings: EngineSettings, server: Server | None) -> RunKey:
    """Returns a run's key. Raises `ModelRefused` if the model's files can't be found or read."""
    digest = task.digest()
    if server:
        name = json.dumps(server.model).encode()
        return RunKey(
            digest + name + json.dumps([server.fingerprint, server.context]).encode(), digest + name
        )
    current = digest + json.dumps([reply_fingerprint(settings), settings.max_context]).encode()
    if settings.revision or not _UNKNOWN_TO_VERSION_1.isdisjoint(reply_settings(settings)):
        return RunKey(current)
    named = {name: getattr(settings, name) for name in _IN_VERSION_1}
    # Version 1 knew only `auto` and `off`. At temperature 0, any other is as good as `off`.
    named["generation_config"] = "auto" if settings.generation_config == "auto" else "off"
    return RunKey(current, digest + json.dumps(named).encode())
