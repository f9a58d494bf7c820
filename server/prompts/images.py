"""Keeps images at their places in messages that are reshaped for a chat template, by placeholders."""

import secrets
from itertools import count, groupby, pairwise
from operator import add

from formwork.server.body import Json

_MARK = f"\ufffc{secrets.token_hex(8)}"
"""The placeholder for an image in a message's text. It is random, so that no request's text holds it."""


def with_images_marked(messages: list[Json]) -> list[Json]:
    """Puts a placeholder in the messages' text for each image.

    Few templates take an image in a tool's result, so those move to a user turn after the results. A numbered
    label in both places says which result each came from.
    """
    marked: list[Json] = []
    numbers = count(1)
    for role, run in groupby(messages, key=lambda message: message["role"]):
        moved = ""
        for message in run:
            message = dict(message)
            if offsets := [image["offset"] for image in message.pop("images", ())]:
                marks = [f"[Image {next(numbers)}]" if role == "tool" else _MARK for _ in offsets]
                if role == "tool":
                    moved += "".join(label + _MARK for label in marks)
                text = message["content"]
                pieces = (text[a:b] for a, b in pairwise([0, *offsets, len(text)]))
                message["content"] = "".join(map(add, pieces, [*marks, ""]))
            marked.append(message)
        if moved:
            marked.append({"role": "user", "content": moved})
    return marked


def with_content_parts(messages: list[Json], always: bool) -> list[Json]:
    """Converts text with image placeholders, or `always` all text, to a template's list of parts."""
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
