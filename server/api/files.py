"""Files in a conversation: their text in the prompt, their part in the source, and their values' pages."""

from bisect import bisect_right
from collections.abc import Mapping
from typing import NamedTuple

from formwork.server.body import Json
from formwork.server.documents.content import Content
from formwork.server.errors import ApiError
from formwork.server.media.files import InlineFile, Reading

Readings = Mapping[InlineFile, Reading]
"""The result of reading each of a request's files, in the request's order."""


def files_of(messages: list[Json]) -> list[InlineFile]:
    return [each["file"] for message in messages for each in message.get("files", ())]


def require_readable(readings: Readings, field: str) -> None:
    for number, (file, reading) in enumerate(readings.items(), start=1):
        if isinstance(reading, str):
            name = f" ({file.name[:200]})" if file.name else ""
            raise ApiError(f"File {number}{name} can't be used. {reading}", field)


def unread(readings: Readings) -> list[Json]:
    """Builds a reply's `unread_files`: an entry for each file that the model did not get in full."""
    return [
        {"file": index, "filename": file.name or None, "reason": reason}
        for index, (file, reading) in enumerate(readings.items())
        if (reason := _missing(reading))
    ]


def with_files_shown(message: Json, readings: Readings) -> Json:
    """Returns a message with its attached files' text in its content, and their pictures among its images."""
    if "files" not in message:
        return message
    original, given = message["content"], message.get("images", [])
    text, images, start, taken = "", [], 0, 0
    end: Json = {"offset": len(original), "images": len(given)}
    for each in [*message["files"], end]:
        between = original[start : each["offset"]]
        if text and between:
            text += "\n" if between.startswith("\n") else "\n\n"
        shift = len(text) - start
        images += [image | {"offset": image["offset"] + shift} for image in given[taken : each["images"]]]
        text += between
        start, taken = each["offset"], each["images"]
        if file := each.get("file"):
            reading = readings[file]
            text += "\n\n" * bool(text) + _shown(file, reading)
            if isinstance(reading, Content):
                images += [{"url": url, "offset": len(text)} for url in reading.images]
    kept = {key: value for key, value in message.items() if key != "files"}
    return kept | {"content": text} | ({"images": images} if images else {})


def _shown(file: InlineFile, reading: Reading) -> str:
    heading = f"File: {' '.join(file.name.split())}" if file.name else "File:"
    text = reading.text if isinstance(reading, Content) else ""
    note = f"[Left out of this file: {reason}]" if (reason := _missing(reading)) else ""
    return "\n".join(filter(None, (heading, file.context, text, note)))


def _missing(reading: Reading) -> str:
    return reading if isinstance(reading, str) else " ".join(reading.missing)


class _Piece(NamedTuple):
    start: int
    content: Content
    file: int | None
    """The index of the attached file that this piece of source text is from. None for the message's text."""
    is_in_message: bool


class Source:
    """What quotes and spans refer to: the text of every file, and then the last user message.

    Later messages' files come first, so that a value which stands in several places is found in the newest
    file. A file's name and the server's notes are not part of it.
    """

    def __init__(self, messages: list[Json], readings: Readings) -> None:
        last = next((each for each in reversed(messages) if each["role"] == "user"), {"content": ""})
        indexes = {file: index for index, file in enumerate(readings)}
        self._pieces: list[_Piece] = []
        start = 0
        for message in reversed(messages if readings else []):
            for file in files_of([message]):
                if isinstance(content := readings[file], Content):
                    self._pieces.append(_Piece(start, content, indexes[file], message is last))
                    start += len(content.text) + 2
        self._pieces.append(_Piece(start, Content(last["content"]), None, True))
        self.text = "\n\n".join(piece.content.text for piece in self._pieces)

    def placed(self, items: list[Json]) -> list[Json]:
        """Makes evidence spans count from the start of their own file or message, not the whole source."""
        if len(self._pieces) == 1:
            return items
        return [item | {"span": item["span"] and self._span(item["span"])} for item in items]

    def _span(self, span: Json) -> Json:
        piece = self._pieces[bisect_right(self._pieces, span["start"], key=lambda each: each.start) - 1]
        text = piece.content.text
        start, end = (min(span[edge] - piece.start, len(text)) for edge in ("start", "end"))
        span = span | {"start": start, "end": end, "text": text[start:end]}
        if piece.file is not None:
            span |= {"file": piece.file} | ({} if piece.is_in_message else {"message": None})
        if place := piece.content.locate(start, end):
            span |= {"page": place.page, "box": list(place.box)}
        return span
