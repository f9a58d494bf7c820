"""The content blocks of an Anthropic request, and the conversion of its turns to Chat messages."""

from collections.abc import Iterable
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag, ValidationInfo, field_validator

from formwork.server.api.content import Text, file_part, image_part, message_members, text_part
from formwork.server.api.foreign import Foreign, is_foreign
from formwork.server.body import Items, Json, Wire

SIGNATURE = "formwork:"
"""The prefix of a thinking block's signature. Clients drop a block that has no signature.

Thinking that is omitted from the reply is stored after the prefix, so the client sends it back.
"""


def _as_blocks(content: Any) -> Any:
    return [text_part(content)] if isinstance(content, str) else content


class TextBlock(Wire):
    type: Literal["text"]
    text: str

    def part(self) -> Json:
        return text_part(self.text)


class InlineSource(Wire):
    type: Literal["base64"]
    media_type: str = Field(max_length=100)
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class LinkedSource(Wire):
    type: Literal["url"]
    url: str


class ImageBlock(Wire):
    type: Literal["image"]
    source: Annotated[InlineSource | LinkedSource, Discriminator("type")]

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
    source: Annotated[PlainSource | BlockSource | InlineSource | LinkedSource, Discriminator("type")]
    context: str = ""

    def part(self) -> Json:
        if isinstance(self.source, InlineSource | LinkedSource):
            return file_part(self.title, self.source.url, self.context)
        return text_part("\n".join(filter(None, (self.title, self.context, self.source.data))))


class SearchResultBlock(Citable):
    type: Literal["search_result"]
    source: str
    content: Text

    def part(self) -> Json:
        return text_part(f"{self.title} ({self.source})\n{self.content}")


class ToolReferenceBlock(Wire):
    """A block that names a tool which the client's own search found.

    All tools are shown to the model anyway.
    """

    type: Literal["tool_reference"]
    tool_name: str

    def part(self) -> Json:
        return text_part(self.tool_name)


ShownBlock = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock


class ForeignBlock(Foreign):
    def part(self) -> Json:
        return text_part(self.note())


_BLOCK_TYPES = (
    *("text", "image", "document", "search_result", "tool_reference"),
    *("thinking", "redacted_thinking", "tool_use", "tool_result"),
)


def _origin(block: Any) -> str:
    kind = block.get("type") if isinstance(block, dict) else None
    return "foreign" if isinstance(kind, str) and is_foreign(kind, _BLOCK_TYPES) else "known"


def _result_origin(block: Any) -> str:
    """Says whether a block in a tool result is one that only Anthropic can read, such as an uploaded file."""
    source = block.get("source") if isinstance(block, dict) else None
    return "foreign" if isinstance(source, dict) and source.get("type") == "file" else _origin(block)


ResultBlocks = Items[
    Annotated[
        Annotated[ShownBlock, Discriminator("type"), Tag("known")] | Annotated[ForeignBlock, Tag("foreign")],
        Discriminator(_result_origin),
    ]
]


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
    content: Annotated[ResultBlocks, BeforeValidator(_as_blocks, str | ResultBlocks)] = Field([])
    is_error: bool = False

    def message(self) -> Json:
        parts = [text_part("Error:")] * self.is_error + [block.part() for block in self.content]
        return {"role": "tool", "tool_call_id": self.tool_use_id, **message_members(parts)}


KnownBlock = ShownBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock
Block = KnownBlock | ForeignBlock
Blocks = Items[
    Annotated[
        Annotated[KnownBlock, Discriminator("type"), Tag("known")] | Annotated[ForeignBlock, Tag("foreign")],
        Discriminator(_origin),
    ]
]


class Turn(Wire):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Blocks, BeforeValidator(_as_blocks, str | Blocks)]

    @field_validator("content")
    @classmethod
    def _check_roles(cls, blocks: list[Block], info: ValidationInfo) -> list[Block]:
        for index, block in enumerate(blocks):
            if isinstance(block, ForeignBlock) and info.data.get("role") != "assistant":
                raise ValueError(f"block {index} is a `{block.type}`, which is not supported")
            owner = "user" if isinstance(block, ToolResultBlock) else "assistant"
            if not isinstance(block, ShownBlock) and info.data.get("role") != owner:
                raise ValueError(f"block {index} is a `{block.type}`, which belongs in the {owner}'s turn")
        return blocks


def as_messages(turns: Iterable[Turn]) -> list[Json]:
    """Converts Anthropic turns to Chat messages. Consecutive turns of one role are merged.

    A turn's tool results become messages before it. So do foreign blocks: in the assistant's own text, the
    model would learn to write such notes itself.
    """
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
        if notes := [block.note() for block in blocks if isinstance(block, ForeignBlock)]:
            messages.append({"role": "note", "content": "\n".join(notes)})
        messages += results if results and not parts else [*results, message]
    return messages
