"""Carries the places of images through the reshaping of messages, as marks in their text."""

import secrets
from itertools import groupby, pairwise

from formwork.server.body import Json

_MARK = f"\ufffc{secrets.token_hex(8)}"
"""Random, so that no request's text holds it."""


def with_images_marked(messages: list[Json]) -> list[Json]:
    """Few templates take an image in a tool's result, so those move to a user turn after the results."""
    marked: list[Json] = []
    for role, run in groupby(messages, key=lambda message: message["role"]):
        moved = ""
        for message in run:
            message = dict(message)
            offsets = [image["offset"] for image in message.pop("images", ())]
            if role == "tool":
                moved += _MARK * len(offsets)
            elif offsets:
                text = message["content"]
                message["content"] = _MARK.join(text[a:b] for a, b in pairwise([0, *offsets, len(text)]))
            marked.append(message)
        if moved:
            marked.append({"role": "user", "content": moved})
    return marked


def with_content_parts(messages: list[Json], always: bool) -> list[Json]:
    """Text with marks, or `always` all text, becomes the list of parts that templates take."""
    return [
        message | {"content": _parts(message["content"])}
        if always or _MARK in message["content"]
        else message
        for message in messages
    ]


def _parts(text: str) -> list[Json]:
    parts: list[Json] = []
    for piece in text.split(_MARK):
        parts += [{"type": "text", "text": piece}] * bool(piece) + [{"type": "image"}]
    return parts[:-1] or [{"type": "text", "text": ""}]
