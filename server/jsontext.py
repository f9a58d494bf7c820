"""Reading JSON and JSON Lines, from a request or a file, with errors that name the cause."""

import codecs
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic_core import from_json

_QUOTED = 20
_CAUSES = {
    "recursion limit exceeded": "nested more than 200 levels deep",
    "unexpected end of hex escape": "a lone surrogate, or half of an escape,",
}
_HIGH, _LOW = r"\\u[dD][89abAB][0-9a-fA-F]{2}", r"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(f"{_HIGH}(?!{_LOW})|{_LOW}(?<!{_HIGH}{_LOW})")


class NotJson(ValueError):
    """A text is not valid JSON. The message names the cause, and reads on from "FILE is" or "Line 3 is"."""


def numbered_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yields a file's non-blank lines with their numbers, as bytes, so that a bad line spoils no other."""
    with path.open("rb") as file:
        lines = (line for chunk in file for line in chunk.splitlines())
        for number, line in enumerate(lines, start=1):
            if line.removeprefix(codecs.BOM_UTF8).strip():
                yield number, line


def decode(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise NotJson(f"not UTF-8 text (byte {error.start + 1}): save it as UTF-8") from None


def parse(text: str) -> Any:
    """Parses JSON. NaN, lone surrogates and nesting past 200 levels are refused."""
    data = text.encode(errors="surrogatepass")
    try:
        return from_json(data, allow_inf_nan=False)
    except ValueError as error:
        reason = _quoting_its_place(str(error), data)
        raise NotJson(f"not valid JSON: {reason}") from None


def with_whole_characters(text: str, replacement: str = "\ufffd") -> str:
    """JSON text with each escape of a lone surrogate replaced, as a UTF-8 encoder in JavaScript does."""
    # With escaped backslashes spelled another way, every backslash starts an escape.
    whole, count = _LONE_SURROGATE.subn(replacement, text.replace("\\\\", "\\u005c"))
    return whole if count else text


def parse_line(line: bytes) -> dict[str, Any]:
    text = decode(line).rstrip()
    if not text.lstrip().startswith("{"):
        raise NotJson(f"not a JSON object, as each line must be: it starts with {text[:_QUOTED]!r}")
    return parse(text)


def _quoting_its_place(message: str, data: bytes) -> str:
    """Adds the offending text to a JSON parser's error, which says only "expected value" for many causes."""
    for jargon, cause in _CAUSES.items():
        message = message.replace(jargon, cause)
    place = re.search(r"line (\d+) column (\d+)$", message)
    if place and message.startswith(("expected", "key", "trailing characters")):
        line = next(islice(io.BytesIO(data), int(place[1]) - 1, None), b"")
        ahead = line[max(int(place[2]) - 1, 0) :][:_QUOTED]
        message += f", at {ahead.decode(errors='ignore').rstrip()!r}"
    return message if b"\n" in data else message.replace("line 1 column", "column")
