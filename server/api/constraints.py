"""Every field that can carry a constraint: OpenAI's, vLLM's, SGLang's, llama.cpp's and ours."""

import dataclasses
import difflib
import json
import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import ConfigDict, Field, StrictBool, field_validator, model_validator

from formwork.grammar.constraints import (
    Choice,
    Dfa,
    Ebnf,
    JsonSchema,
    KeyOrder,
    Lark,
    Regex,
    Whitespace,
    grammar_constraint,
)
from formwork.grammar.readings.locales import parse_locale
from formwork.server.body import ClosedWire, Items, Json, Wire, parse_json
from formwork.server.errors import ApiError, unsupported

Schema = Json | StrictBool | str
"""A JSON schema in a request, as a value or as JSON text."""
Index = Annotated[int, Field(ge=0, lt=2**31)]
AnswerConstraint = JsonSchema | Regex | Choice | Ebnf | Lark | Dfa

ANY_OBJECT = JsonSchema('{"type":"object"}')
_JSON_OPTIONS = {"whitespace", "key_order", "quote"}
_LOOKS_LIKE_A_CONSTRAINT = re.compile(
    "guided|grammar|schema|regex|bnf|lark|constrain|structur|format|json|choice|dfa|pattern|tool|extra_body",
    re.IGNORECASE,
)


class GivenConstraint(NamedTuple):
    field: str
    """The name of the request field that holds the constraint."""
    constraint: AnswerConstraint


def schema_text(schema: Schema, field: str) -> str:
    parsed = parse_json(schema.encode(), field) if isinstance(schema, str) else schema
    try:
        return json.dumps(parsed, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except ValueError:
        raise ApiError(f"`{field}` holds a number that is too large.", field) from None


class NamedSchema(ClosedWire):
    name: str = ""
    description: str = ""
    definition: Schema | None = Field(None, alias="schema")
    strict: bool = False


class Format(NamedSchema):
    """A request's `response_format`, in any of the APIs' shapes.

    Chat nests the schema under `json_schema`. Responses and llama.cpp put it beside `type`.
    """

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def constraints(self, field: str) -> Iterator[GivenConstraint]:
        given = [named for named in (self.json_schema, self) if named and named.definition is not None]
        if self.type == "json_schema" and not given:
            raise ApiError(f"`{field}` has the type json_schema, but no `schema`.", field)
        if self.type == "text" and given:
            raise ApiError(f"`{field}` has a schema, so its type must be json_schema, not text.", field)
        if self.type == "json_object" and not given:
            yield GivenConstraint(field, ANY_OBJECT)
        for named in given:
            assert named.definition is not None
            yield GivenConstraint(
                field, JsonSchema(schema_text(named.definition, field), named.strict or self.strict)
            )

    @property
    def purpose(self) -> str:
        return (self.json_schema or self).description


class Automaton(ClosedWire):
    start: Index
    accept: Items[Index]
    transitions: Items[tuple[Index, Index, Index]]
    """The automaton's transitions, each as [state, token id, next state]."""

    def constraint(self) -> Dfa:
        return Dfa(self.start, frozenset(self.accept), tuple(self.transitions))


class StructuredOutputs(ClosedWire):
    json_: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    """A grammar for the reply: EBNF or GBNF from the rule `root`, or Lark from `start`."""
    dfa: Automaton | None = None
    whitespace: Whitespace = "auto"
    key_order: KeyOrder = "auto"
    """The order of an object's keys. With `auto`, required keys keep theirs and optional ones go anywhere."""
    quote: bool = False
    """If true, each string without `enum`, `const`, `format` or `pattern` must be a passage of the source."""
    repair: bool | None = None
    """Whether the server may repair values. False leaves every token to the model under the mask.

    It is true by default, unless the server has `--no-repair`.
    """
    locale: str | None = Field(default=None, max_length=64)
    """A tag such as `de-DE`, which settles how the source's numbers and dates are read."""

    @field_validator("locale")
    @classmethod
    def _check_locale(cls, tag: str | None) -> str | None:
        if tag is not None:
            parse_locale(tag)
        return tag


class ConstrainedBody(Wire):
    """A request body that may constrain its output. Unknown fields are ignored, unless they resemble that."""

    model_config = ConfigDict(extra="allow")
    IGNORED: ClassVar[frozenset[str]] = frozenset({"guided_decoding_backend", "max_tool_calls"})
    """Unknown request fields that are safe to ignore, though their names resemble a constraint's."""

    response_format: Format | None = None
    structured_outputs: StructuredOutputs = Field(default_factory=StructuredOutputs)
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None
    json_schema: Schema | None = None
    regex: str | None = None
    ebnf: str | None = None
    grammar: str | None = None

    @model_validator(mode="after")
    def _check_unknown_fields(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name not in self.IGNORED:
                self.check_unknown_field(name[:100], value)
        return self

    def check_unknown_field(self, name: str, value: Any) -> None:
        if meant := difflib.get_close_matches(name, type(self).model_fields, n=1, cutoff=0.85):
            raise unsupported(name, f"Did you mean `{meant[0]}`?")
        if value and _LOOKS_LIKE_A_CONSTRAINT.search(name):
            raise unsupported(name, "Give a constraint as `response_format` or `structured_outputs`.")

    def has_tools(self) -> bool:
        return bool(getattr(self, "tools", None))

    def formats(self) -> dict[str, Format]:
        return {"response_format": self.response_format} if self.response_format else {}

    def answer_constraint(self) -> GivenConstraint | None:
        found = list(self._constraints())
        if len(found) > 1:
            both = f"`{found[0].field}` and `{found[1].field}`"
            raise ApiError(f"A request takes one constraint, but this has {both}.", found[1].field)
        options = self.structured_outputs.model_dump(include=_JSON_OPTIONS, exclude_defaults=True)
        if found and isinstance(schema := found[0].constraint, JsonSchema):
            return GivenConstraint(found[0].field, dataclasses.replace(schema, **options))
        for name in options:
            if name == "whitespace" or not self.has_tools():
                field = f"structured_outputs.{name}"
                raise ApiError(f"`{field}` needs a JSON schema or json_object beside it.", field)
        return found[0] if found else None

    def _constraints(self) -> Iterator[GivenConstraint]:
        for field, given in self.formats().items():
            yield from given.constraints(field)
        ours = self.structured_outputs
        schemas = {
            "structured_outputs.json": ours.json_,
            "structured_outputs.json_object": ANY_OBJECT.text if ours.json_object else None,
            "guided_json": self.guided_json,
            "json_schema": self.json_schema,
        }
        for field, schema in schemas.items():
            if schema is not None:
                yield GivenConstraint(field, JsonSchema(schema_text(schema, field)))
        others: list[tuple[str, Any, Callable[[Any], AnswerConstraint]]] = [
            ("structured_outputs.regex", ours.regex, Regex),
            ("structured_outputs.choice", ours.choice, _choice),
            ("structured_outputs.grammar", ours.grammar, grammar_constraint),
            ("structured_outputs.dfa", ours.dfa, Automaton.constraint),
            ("guided_regex", self.guided_regex, Regex),
            ("guided_choice", self.guided_choice, _choice),
            ("guided_grammar", self.guided_grammar, grammar_constraint),
            ("regex", self.regex, Regex),
            ("ebnf", self.ebnf, grammar_constraint),
            # llama.cpp's clients send an empty grammar for none.
            ("grammar", self.grammar or None, grammar_constraint),
        ]
        for field, value, build in others:
            if value is not None:
                yield GivenConstraint(field, build(value))


def _choice(options: list[str]) -> Choice:
    return Choice(tuple(options))
