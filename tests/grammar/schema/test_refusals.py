import pytest

from benchmarks.schema_serving import HOSTILE
from formwork.grammar.constraints import JsonSchema
from formwork.grammar.errors import ConstraintRefused, ConstraintUnmet
from tests.grammar.walks import record

STRING = {"type": "string"}

REFUSED = [
    (record(a={"type": "whole"}), "/properties/a/type", "must be one of"),
    ({"required": "a"}, "/required", "array of property names"),
    ({"properties": {"a/b": 5}}, "/properties/a~1b", "object or a boolean"),
    ({"maxLength": -1}, "/maxLength", "whole number"),
    ({"pattern": "(a"}, "/pattern", "never closed"),
    ({"pattern": r"\p{Nonsense}"}, "/pattern", "not supported"),
    ({"$ref": "#/$defs/lost"}, "/$ref", "does not exist"),
    ({"$ref": "urn:example:elsewhere"}, "/$ref", "never fetched"),
    ({"anyOf": [{"$ref": "#"}, STRING]}, "/anyOf", "back to itself"),
    (record(a={"$ref": "#"}), "/required", "without end"),
    (record(a={"enum": []}), "/properties/a/enum", "allows no value"),
    (record(a={"type": "number", "minimum": 2, "maximum": 1}), "/properties/a/minimum", "no number"),
    ({"type": "integer", "minimum": 1, "maximum": 4, "multipleOf": 5}, "/minimum", "no multiple"),
    (STRING | {"pattern": "^a{6}$", "maxLength": 4}, "/pattern", "matches no string"),
    ({"allOf": [STRING, {"type": "null"}]}, "/allOf/1/type", "allows no value"),
    ({"oneOf": [STRING, STRING]}, "/oneOf", "can't be met"),
    (
        {"type": "array", "items": {"enum": [1]}, "minItems": 2, "uniqueItems": True},
        "/uniqueItems",
        "more different",
    ),
    (
        record(a=STRING) | {"minProperties": 2, "additionalProperties": False},
        "/minProperties",
        "is more than",
    ),
    (False, "", "allows no value"),
]


@pytest.mark.parametrize(("schema", "pointer", "words"), REFUSED)
def test_a_refusal_names_the_place_and_the_cause(grammar_of, schema, pointer, words):
    with pytest.raises(ConstraintRefused, match=words) as refusal:
        grammar_of(schema)
    assert refusal.value.pointer == pointer
    assert pointer in str(refusal.value)


@pytest.mark.parametrize(
    "text", ["{", '{"maximum": NaN}', '{"const": "\\ud800"}', HOSTILE["nesting 30,000 deep"]()], ids=range(4)
)
def test_text_that_is_no_schema_is_refused(compiler, text):
    with pytest.raises(ConstraintRefused):
        compiler.compile_now(JsonSchema(text))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("15,000 chained references", "1"),
        ("maxItems of 100,000", "[1, 2]"),
        ("3,000 optional keys", '{"key2999": 1}'),
    ],
)
def test_large_schemas_are_served(compiler, name, text):
    assert compiler.compile_now(JsonSchema(HOSTILE[name]())).check(text).accepted


def test_validation_that_would_take_exponential_time_fails_instead(grammar_of):
    twice = {"allOf": [{"items": {"$ref": "#"}}, {"items": {"$ref": "#"}}]}
    grammar = grammar_of({"type": "array"} | twice)
    assert grammar.check("[[[]]]").accepted
    try:
        assert grammar.check("[" * 60 + "]" * 60).accepted
    except ConstraintUnmet as error:
        assert "too costly" in str(error)
