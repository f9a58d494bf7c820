"""JSON pointers (RFC 6901): writing one, and following one."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote


def child_pointer(pointer: str, step: object) -> str:
    return f"{pointer}/{str(step).replace('~', '~0').replace('/', '~1')}"


def pointer_of(steps: Iterable[object]) -> str:
    return "".join(child_pointer("", step) for step in steps)


def value_at(root: Any, pointer: str) -> Any:
    """Returns the value at a JSON pointer, or raises `LookupError` if there is none."""
    value = root
    for step in pointer.split("/")[1:]:
        if isinstance(value, list) and step.isdecimal() and len(step) < 10:
            value = value[int(step)]
        elif isinstance(value, dict):
            value = value[step.replace("~1", "/").replace("~0", "~")]
        else:
            raise LookupError(pointer)
    return value


def local_target(root: Any, reference: Any) -> Any:
    """Returns the subschema that a local `$ref` such as `#/$defs/a` names, or else None."""
    if isinstance(reference, str) and reference.startswith("#/"):
        with suppress(LookupError):
            return value_at(root, unquote(reference[1:]))
    return None
