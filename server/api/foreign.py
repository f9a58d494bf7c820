"""History that only another provider's server understands, such as its web searches and its compactions.

A client that has used that provider sends it with every later request. The model is shown it as a note.
"""

import difflib
from collections.abc import Collection
from typing import Any

from pydantic import ConfigDict

from formwork.server.api.tool_types import Name
from formwork.server.body import Wire
from formwork.server.prompts.history import as_json

LEFT_OUT = "(left out: not readable here)"
_BOOKKEEPING = frozenset({"id", "cache_control", "signature", "fingerprint"})


class Foreign(Wire):
    """An input item or a content block of a type that this server has no other use for."""

    model_config = ConfigDict(extra="allow")

    type: Name

    def note(self) -> str:
        members = {
            name: value for name, value in (self.model_extra or {}).items() if name not in _BOOKKEEPING
        }
        if self.type == "image_generation_call":
            members["result"] = LEFT_OUT
        if self.type in ("image", "document"):
            members["source"] = LEFT_OUT
        return f"[{self.type}: {as_json(_readable(members))}]"


def is_foreign(kind: str, known: Collection[str]) -> bool:
    """Whether an input item's `type` belongs to another provider.

    A near misspelling of a known one doesn't.
    """
    return bool(kind) and kind not in known and not difflib.get_close_matches(kind[:100], known, 1, 0.88)


def _readable(value: Any) -> Any:
    """Copies a JSON value without its ciphertext and base64, which would only fill the model's context."""
    if isinstance(value, list):
        return [_readable(item) for item in value]
    if isinstance(value, dict):
        opaque = ("encrypted_", "data") if value.get("type") == "base64" else "encrypted_"
        return {key: LEFT_OUT if key.startswith(opaque) else _readable(each) for key, each in value.items()}
    is_data_url = isinstance(value, str) and value.startswith("data:") and ";base64," in value[:200]
    return LEFT_OUT if is_data_url else value
