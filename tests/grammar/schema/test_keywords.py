"""Each keyword admits what it should and nothing else, and is enforced where the manual says."""

import json

import pytest

from formwork.grammar.errors import InvalidDocument
from tests.grammar.walks import encode, record

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
SET = {"type": "array", "uniqueItems": True}


def closed(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


# name: schema, valid, invalid
MASKED = {
    "bounds": (INTEGER | {"minimum": 0.5, "exclusiveMaximum": 4}, [1, 3], [0, 4, 1.5]),
    "multiples": ({"type": "number", "multipleOf": 0.25}, [7.5, -0.75, 3], [0.1, 7.3]),
    "merged multiples": (INTEGER | {"allOf": [{"multipleOf": 4}, {"multipleOf": 6}]}, [12, -24], [4, 6]),
    "draft 4 bounds": (DRAFT_4 | {"type": "number", "minimum": 2, "exclusiveMinimum": True}, [2.5], [2]),
    "lengths": (STRING | {"minLength": 2, "maxLength": 3}, ['"\n', "日本語"], ["\n", "abcd"]),
    "search": (STRING | {"pattern": "b+c"}, ["abbcd", '"bc\n'], ["ac"]),
    "anchors in groups": (STRING | {"pattern": "(^a|b$)"}, ["ax", "xb"], ["xa", "bx"]),
    "ascii shorthands": (STRING | {"pattern": r"^[\w-.]\d$"}, ["-1", "a1"], ["é1", "a٣"]),
    "lookaheads": (STRING | {"pattern": r"^(?=.*\d)(?=.*[A-Z]).{3}$"}, ["1aB"], ["1ab", "AAA"]),
    "date": (DRAFT_4 | STRING | {"format": "date"}, ["2000-02-29"], ["1900-02-29", "0000-01-01"]),
    "uri": (STRING | {"format": "uri", "maxLength": 2083}, ["https://a.test/b?c#d"], ["a b", "/x"]),
    "ipv6": (STRING | {"format": "ipv6"}, ["::", "1::2:1.2.3.4"], ["1::2::3", "1:2"]),
    "annotations": (STRING | {"format": "colour", "x-guidance": 5, "title": None}, ["x"], [1]),
    "enum and limits": ({"enum": ["a", "bb", 1, [2]], "minLength": 2}, ["bb", 1, [2]], ["a", True]),
    "nullable": (STRING | {"nullable": True, "enum": ["a"]}, ["a", None], ["b"]),
    "nullable under a draft": (DRAFT_7 | STRING | {"nullable": True}, ["a"], [None]),
    "old tuple": (
        DRAFT_7 | {"items": [INTEGER, STRING], "additionalItems": False},
        [[1], [1, ""]],
        [[1, "", 1]],
    ),
    "ref sibling": ({"$ref": "#/$defs/n", "maximum": 3, "$defs": {"n": INTEGER}}, [3], [4, "a"]),
    "old ref sibling": (
        DRAFT_7 | {"$ref": "#/definitions/n", "maximum": 3, "definitions": {"n": INTEGER}},
        [4],
        [""],
    ),
    "ids": (
        {"$id": "http://a.test/x", "$ref": "y#n", "$defs": {"y": {"$id": "y", "$anchor": "n"} | INTEGER}},
        [1],
        [""],
    ),
    "recursion": (closed(next={"$ref": "#"}), [{"next": {"next": {}}}], [{"next": 1}]),
    "order": (record(b=INTEGER, a=INTEGER), [{"b": 1, "a": 2, "c": 3}], [{"a": 2, "b": 1}]),
    "not values": (STRING | {"not": {"enum": ["root", ""]}}, ["roo", "roots"], ["root", ""]),
    "not a range": (INTEGER | {"not": {"minimum": 3, "maximum": 5}}, [2, 6], [3, 5]),
    "one key": (
        closed(a=INTEGER, b=INTEGER) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "condition": (
        record(unit=STRING, n=INTEGER)
        | {"if": {"properties": {"unit": {"const": "%"}}}, "then": {"properties": {"n": {"maximum": 100}}}},
        [{"unit": "%", "n": 100}, {"unit": "%%", "n": 101}],
        [{"unit": "%", "n": 101}],
    ),
    "dependency": (
        closed(a=INTEGER, b=INTEGER) | {"dependentRequired": {"a": ["b"]}},
        [{"b": 1}],
        [{"a": 1}],
    ),
    "unevaluated": (
        {"allOf": [record(a=INTEGER), record(b=INTEGER)], "unevaluatedProperties": False},
        [{"a": 1, "b": 2}],
        [{"a": 1, "b": 2, "c": 3}],
    ),
    "key patterns": (
        closed(ab={"minimum": 0}) | {"patternProperties": {"^a": INTEGER, "^b": STRING}},
        [{"ab": 1, "bx": "", "ax": -1}],
        [{"ab": ""}, {"ab": -1}, {"bx": 1}, {"c": 1}],
    ),
    "key names": ({"type": "object", "propertyNames": {"pattern": "^[A-Z]$"}}, [{"A": 1}], [{"a": 1}]),
}

# name: schema, valid, invalid, the keyword that is checked
CHECKED = {
    "set": (SET, [[1, True, "1"]], [[1, 1.0], [{"a": 1, "b": 2}, {"b": 2, "a": 1}]], "/uniqueItems"),
    "set in a union": (
        {"anyOf": [record(k={"const": 1}, v=SET), record(k={"const": 2}, v={"type": "array"})]},
        [{"k": 2, "v": [1, 1]}],
        [{"k": 1, "v": [1, 1]}],
        "/anyOf/0/properties/v/uniqueItems",
    ),
    "contains": ({"contains": {"const": 1}, "maxContains": 1}, [[2, 1]], [[2], [1, 1]], "/contains"),
    "lookbehind": (STRING | {"pattern": "(?<!-)$"}, ["a"], ["a-"], "/pattern"),
    "backreference": (STRING | {"pattern": r"^(.)\1$"}, ["aa"], ["ab"], "/pattern"),
    "email": (STRING | {"format": "email"}, ["a.b@c.test"], ["a@" + "b" * 70], "/format"),
    "overlap": ({"oneOf": [STRING | {"pattern": "a"}, STRING | {"pattern": "b"}]}, ["a"], ["ab"], "/oneOf"),
    "not a multiple": (INTEGER | {"not": {"multipleOf": 2}}, [21], [12], "/not"),
    "huge bound": (INTEGER | {"maximum": 2**64 - 1}, [2**64 - 1], [2**64], "/maximum"),
    "few keys": (
        closed(a=INTEGER, b=INTEGER) | {"maxProperties": 1},
        [{"b": 1}],
        [{"a": 1, "b": 1}],
        "/maxProperties",
    ),
    "short keys": ({"propertyNames": {"maxLength": 1}}, [{"a": 1}], [{"ab": 1}], "/propertyNames"),
    "recursive key pattern": (
        closed(a={"$ref": "#"}) | {"patternProperties": {"^a": {"$ref": "#"}}},
        [{"a": {"ab": {}}}],
        [{"b": {}}, {"ab": 1}],
        "/patternProperties",
    ),
    "overlapping key patterns": (
        {"patternProperties": {"a": INTEGER, "b": {"minimum": 5}}},
        [{"ab": 5, "b": ""}],
        [{"ab": 4}, {"ab": ""}],
        "/patternProperties",
    ),
}


def assert_exact(grammar, vocabulary, valid, invalid):
    for instance in valid:
        assert grammar.check(json.dumps(instance, ensure_ascii=False)).accepted, instance
    for instance in invalid:
        text = json.dumps(instance, ensure_ascii=False)
        assert not grammar.check(text).accepted, instance
        assert not reaches_last_validation(grammar, vocabulary, text), instance


def reaches_last_validation(grammar, vocabulary, text):
    guide = grammar.plain_guide(None)
    try:
        if all(map(guide.accept, encode(vocabulary, text))) and guide.matcher.accept(
            vocabulary.stop_tokens[0]
        ):
            return isinstance(guide.checker.finish(guide.states[-1], guide.text).error, InvalidDocument)
        return False
    finally:
        guide.release()


@pytest.mark.parametrize("name", MASKED)
def test_masked(grammar_of, vocabulary, name):
    schema, valid, invalid = MASKED[name]
    assert grammar_of(schema).checked_on_close == ()
    assert_exact(grammar_of(schema), vocabulary, valid, invalid)


@pytest.mark.parametrize("name", CHECKED)
def test_checked_on_close(grammar_of, vocabulary, name):
    schema, valid, invalid, pointer = CHECKED[name]
    assert grammar_of(schema).checked_on_close == (pointer,)
    assert_exact(grammar_of(schema), vocabulary, valid, invalid)


def test_strict_closes_the_merged_object_unless_it_speaks_of_others(grammar_of):
    merged = grammar_of({"allOf": [record(a=INTEGER), record(b={"type": "object"})]}, strict=True)
    assert merged.check('{"a": 1, "b": {"any": 1}}').accepted
    assert not merged.check('{"a": 1, "b": {}, "c": 1}').accepted
    spoken = grammar_of(record(a=INTEGER) | {"additionalProperties": True}, strict=True)
    assert spoken.check('{"a": 1, "c": 1}').accepted


def test_a_number_that_a_client_would_round_out_of_range_is_rejected(grammar_of):
    grammar = grammar_of({"type": "number", "exclusiveMaximum": 1})
    assert grammar.check("0.999").accepted
    assert not grammar.check("0." + "9" * 20).accepted


def test_an_impossible_optional_property_is_left_out(grammar_of):
    grammar = grammar_of(closed(a=INTEGER | {"minimum": 2, "maximum": 1}, b=INTEGER))
    assert grammar.check('{"b": 1}').accepted
    assert grammar.check('{"a": 1}').offset == 2
