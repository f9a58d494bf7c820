"""The content blocks of a request, and its turns as Chat's messages."""

from collections.abc import Iterable
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, ValidationInfo, field_validator

from formwork.server.api.content import Text, image_part, message_members, text_part
from formwork.server.body import Items, Json, Wire

SIGNATURE = "formwork:"
"""Clients drop a thinking block that has none. Omitted thinking follows it, and so comes back to us."""


def _as_blocks(content: Any) -> Any:
    return [text_part(content)] if isinstance(content, str) else content


class TextBlock(Wire):
    type: Literal["text"]
    text: str

    def part(self) -> Json:
        return text_part(self.text)


class InlineImage(Wire):
    type: Literal["base64"]
    media_type: str = Field(max_length=100)
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class LinkedImage(Wire):
    type: Literal["url"]
    url: str


class ImageBlock(Wire):
    type: Literal["image"]
    source: Annotated[InlineImage | LinkedImage, Discriminator("type")]

    def part(self) -> Json:
        return image_part(self.source.url)


class PlainSource(Wire):
    type: Literal["text"]
    data: str


class BlockSource(Wire):
    type: Literal["content"]
    data: Text = Field(alias="content")


class Citable(Wire):
    title: str = ""
    citations: Json = Field({})

    @field_validator("citations")
    @classmethod
    def _refuse_citations(cls, citations: Json) -> Json:
        if citations.get("enabled"):
            raise ValueError("they are not supported. `evidence` gives each value's place in the source")
        return citations


class DocumentBlock(Citable):
    type: Literal["document"]
    source: Annotated[PlainSource | BlockSource, Discriminator("type")]
    context: str = ""

    def part(self) -> Json:
        return text_part("\n".join(filter(None, (self.title, self.context, self.source.data))))


class SearchResultBlock(Citable):
    type: Literal["search_result"]
    source: str
    content: Text

    def part(self) -> Json:
        return text_part(f"{self.title} ({self.source})\n{self.content}")


class ToolReferenceBlock(Wire):
    """A tool that the client's own search has found. Deferred tools are always shown, so its name will do."""

    type: Literal["tool_reference"]
    tool_name: str

    def part(self) -> Json:
        return text_part(self.tool_name)


ShownBlock = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock
ShownBlocks = Items[Annotated[ShownBlock, Discriminator("type")]]


class ThinkingBlock(Wire):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""

    @property
    def thought(self) -> str:
        is_ours = self.signature.startswith(SIGNATURE)
        return self.thinking or (self.signature.removeprefix(SIGNATURE) if is_ours else "")


class ToolUseBlock(Wire):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = Field({})

    def call(self) -> Json:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.input}}


class ToolResultBlock(Wire):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[ShownBlocks, BeforeValidator(_as_blocks, str | ShownBlocks)] = Field([])
    is_error: bool = False

    def message(self) -> Json:
        parts = [text_part("Error:")] * self.is_error + [block.part() for block in self.content]
        return {"role": "tool", "tool_call_id": self.tool_use_id, **message_members(parts)}


Block = ShownBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock
Blocks = Items[Annotated[Block, Discriminator("type")]]


class Turn(Wire):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Blocks, BeforeValidator(_as_blocks, str | Blocks)]

    @field_validator("content")
    @classmethod
    def _check_roles(cls, blocks: list[Block], info: ValidationInfo) -> list[Block]:
        for index, block in enumerate(blocks):
            owner = "user" if isinstance(block, ToolResultBlock) else "assistant"
            if not isinstance(block, ShownBlock) and info.data.get("role") != owner:
                raise ValueError(f"block {index} is a `{block.type}`, which belongs in the {owner}'s turn")
        return blocks


def as_messages(turns: Iterable[Turn]) -> list[Json]:
    """Turns of one role in a row are one turn. Its tool results become messages before it."""
    messages = []
    for role, run in groupby(turns, key=lambda turn: turn.role):
        blocks = [block for turn in run for block in turn.content]
        results = [block.message() for block in blocks if isinstance(block, ToolResultBlock)]
        parts = [block.part() for block in blocks if isinstance(block, ShownBlock)]
        message = {"role": role, **message_members(parts)}
        if thought := "\n".join(b.thought for b in blocks if isinstance(b, ThinkingBlock) and b.thought):
            message["reasoning_content"] = thought
        if calls := [block.call() for block in blocks if isinstance(block, ToolUseBlock)]:
            message["tool_calls"] = calls
        messages += results if results and not parts else [*results, message]
    return messages
