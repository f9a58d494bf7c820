"""Chat's replies as typed objects. A field that is not declared here is still there, as an attribute."""

from typing import Any, Generic, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from typing_extensions import TypeVar

Parsed = TypeVar("Parsed", bound=BaseModel, default=Any)
FinishReason = Literal["stop", "length", "tool_calls"]


class _Open(BaseModel):
    model_config = ConfigDict(extra="allow")


class Function(_Open):
    name: str | None = None
    """The name of the called function. In a stream, only a call's first chunk has it."""
    arguments: str = ""


class ToolCall(_Open):
    id: str | None = None
    type: str | None = None
    function: Function


class ToolCallDelta(ToolCall):
    index: int


class Message(_Open, Generic[Parsed]):
    role: str
    content: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    parsed: Parsed | None = Field(default=None, exclude=True)
    """An instance of the class that was given as `response_format`, unless the model called tools."""


class Delta(_Open):
    role: str | None = None
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCallDelta] | None = None


class TopLogprob(_Open):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class Logprobs(_Open):
    content: list[TokenLogprob]


class Span(_Open):
    message: int
    start: int
    end: int
    text: str


class Evidence(_Open):
    pointer: str
    confidence: float
    likelihood: float
    span: Span | None = None
    intervention: str | None = None
    reason: str | None = None
    probabilities: Any = None
    call: int | None = None


class Intervention(_Open):
    pointer: str
    kind: str
    reason: str
    original: str | None = None
    call: int | None = None


class _Choice(_Open):
    index: int
    finish_reason: FinishReason | None = None
    logprobs: Logprobs | None = None
    evidence: list[Evidence] | None = None
    interventions: list[Intervention] | None = None


class Choice(_Choice, Generic[Parsed]):
    message: Message[Parsed]


class ChunkChoice(_Choice):
    delta: Delta


class PromptTokensDetails(_Open):
    cached_tokens: int


class CompletionTokensDetails(_Open):
    reasoning_tokens: int
    forced_tokens: int
    drafted_tokens: int
    forward_passes: int


class Usage(_Open):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


class _Envelope(_Open):
    id: str
    object: str
    created: int
    model: str


class ChatCompletion(_Envelope, Generic[Parsed]):
    choices: list[Choice[Parsed]]
    usage: Usage


class ChatCompletionChunk(_Envelope):
    choices: list[ChunkChoice]
    usage: Usage | None = None


class ParseError(ValueError):
    """A reply is no instance of the `response_format` class: it was cut off, or a validator rejected it."""

    def __init__(self, message: str, completion: ChatCompletion) -> None:
        super().__init__(message)
        self.completion = completion


def read_completion(reply: dict[str, Any], response_format: Any) -> ChatCompletion:
    completion: ChatCompletion = ChatCompletion.model_validate(reply)
    if not isinstance(response_format, type):
        return completion
    assert issubclass(response_format, BaseModel)
    for choice in completion.choices:
        if choice.message.tool_calls:
            continue
        try:
            choice.message.parsed = response_format.model_validate_json(choice.message.content or "")
        except ValidationError as error:
            reason = f"The reply is not a valid {response_format.__name__}: {error}"
            if choice.finish_reason == "length":
                tokens = completion.usage.completion_tokens
                reason = (
                    f'The reply was cut off at {tokens} tokens. Raise max_tokens, or pass on_length="close".'
                )
            raise ParseError(reason, completion) from error
    return completion
