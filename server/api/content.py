"""A message's content: a string, or parts of text, images and files."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from formwork.server.body import Json
from formwork.server.media.files import InlineFile

_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "reasoning_text": "text",
    "refusal": "refusal",
}
_IMAGE_TYPES = ("image_url", "input_image")
_FILE_TYPES = ("file", "input_file")


class UnsupportedPart(ValueError):
    """A content part of a message that is well formed, but that no model here can be shown."""


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": url}


def file_part(name: str, data: str, context: str = "") -> Json:
    return {"type": "file", "file": {"filename": name, "file_data": data}, "context": context}


def message_members(content: str | list[Json]) -> Json:
    """Converts content parts to a message's `content` text and, if it has any, `images` and `files`.

    Each image and file has its offset in the text. A file also has the number of `images` before it, since
    several may share an offset.
    """
    if isinstance(content, str):
        return {"content": content}
    texts: list[str] = []
    images: list[Json] = []
    files: list[Json] = []
    length = 0
    for part in content:
        if part["type"] == "text":
            texts.append(f"\n{part['text']}" if texts else part["text"])
            length += len(texts[-1])
        elif part["type"] == "file":
            file = InlineFile(part["file"]["filename"], part["file"]["file_data"], part["context"])
            files.append({"file": file, "offset": length, "images": len(images)})
        else:
            images.append({"url": part["image_url"], "offset": length})
    attached = {"images": images, "files": files}
    return {"content": "".join(texts)} | {name: each for name, each in attached.items() if each}


def _normalize(content: Any) -> Any:
    """Joins a message's content parts into one string, unless an image or a file is among them."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError("it must be a string, or a list of parts")
    parts = [_part(part, index) for index, part in enumerate(content)]
    return parts if any(part["type"] != "text" for part in parts) else message_members(parts)["content"]


def with_unsupported_parts_noted(content: Any) -> Any:
    """Replaces content parts that the model can't be shown with notes that say so.

    Tool results and the assistant's turns stay in the history, so refusing a part would end the session.
    """

    def noted(index: int, part: Any) -> Any:
        try:
            _part(part, index)
        except UnsupportedPart:
            return text_part(f"[A part of the type {part['type'][:50]} was left out: it can't be read here.]")
        return part

    return [noted(*each) for each in enumerate(content)] if isinstance(content, list) else content


def split_thinking(parts: list[Any]) -> tuple[str, list[Any]]:
    """The text of the `thinking` parts that Anthropic's and Mistral's replies have, and the other parts."""
    thoughts, others = [], []
    for part in parts:
        if isinstance(part, dict) and part.get("type") == "thinking":
            thoughts.append(_text_only(part.get("thinking") or ""))
        else:
            others.append(part)
    return "\n".join(thoughts), others


def _text_only(content: Any) -> Any:
    text = _normalize(content)
    if isinstance(text, list):
        raise ValueError("it can hold only text")
    return text


def _part(part: Any, index: int) -> Json:
    kind = part.get("type") if isinstance(part, dict) else None
    if not isinstance(kind, str):
        raise ValueError(f"part {index} must be an object with a `type`")
    if kind in _IMAGE_TYPES:
        image = part.get("image_url")
        url = image.get("url") if isinstance(image, dict) else image
        if not isinstance(url, str):
            message = f"part {index} needs a data: URL as its `image_url`. There are no stored files"
            raise UnsupportedPart(message)
        return image_part(url)
    if kind in _FILE_TYPES:
        return _file_part(part.get("file", part), index)
    if kind not in _TEXT_KEYS:
        message = f"part {index} has the type `{kind[:50]}`, but only text, images and files are supported"
        raise UnsupportedPart(message)
    text = part.get(_TEXT_KEYS[kind])
    if not isinstance(text, str):
        raise ValueError(f"part {index} needs a string as its `{_TEXT_KEYS[kind]}`")
    return text_part(text)


def _file_part(file: Any, index: int) -> Json:
    """Converts a request's file part to the internal form. A link passes here, and the reader refuses it."""
    members = file if isinstance(file, dict) else {}
    data, name = members.get("file_data") or members.get("file_url"), members.get("filename")
    if not isinstance(data, str):
        raise UnsupportedPart(f"part {index} needs base64 as its `file_data`. There are no stored files")
    if not isinstance(name, str | None):
        raise ValueError(f"part {index} needs a string as its `filename`")
    return file_part(name or "", data)


Text = Annotated[str, BeforeValidator(_text_only, json_schema_input_type=str | list[Json])]
TextAndImages = Annotated[str | list[Json], BeforeValidator(_normalize)]
ToolOutput = Annotated[TextAndImages, BeforeValidator(with_unsupported_parts_noted)]
