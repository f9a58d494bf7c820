"""JSON strings as a model writes them: perhaps unfinished, or with escapes that JSON doesn't have."""

import json
import re

STRING = re.compile(rb'\s*"((?>(?:[^"\\\n\xff]|\\[^\xff])*))')
"""Matches a JSON string's opening quote, and its text up to the closing one."""

_ESCAPE = re.compile(r"\\(?:ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|u(?!d[89a-f])[0-9a-f]{4}|[^u])", re.I)


def is_closed(written: bytes) -> bool:
    string = STRING.match(written)
    return string is not None and written.startswith(b'"', string.end())


def string_at(written: bytes) -> str:
    """Decodes the JSON string that `written` starts with, even if unfinished.

    An invalid escape stays as it is.
    """
    string = STRING.match(written)
    return _ESCAPE.sub(_character, string[1].decode(errors="replace")) if string else ""


def _character(escape: re.Match[str]) -> str:
    try:
        return str(json.loads(f'"{escape[0]}"'))
    except ValueError:
        return escape[0]
