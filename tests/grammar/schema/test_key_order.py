import json
from itertools import permutations

import pytest

from tests.grammar.walks import decode, encode

NUMBER = {"type": "integer"}


def keys(names, required="", **more):
    return {"type": "object", "properties": dict.fromkeys(names, NUMBER), "required": list(required)} | more


def admitted(grammar, names, lengths):
    orders = (order for length in lengths for order in permutations(names, length))
    return {"".join(order) for order in orders if grammar.check(json.dumps(dict.fromkeys(order, 1))).accepted}


@pytest.mark.parametrize(
    ("key_order", "expected"),
    [("declared", "ac abc"), ("auto", "ac abc bac acb"), ("any", "ac ca abc acb bac bca cab cba")],
)
def test_each_order_admits_just_its_documents(grammar_of, key_order, expected):
    grammar = grammar_of(keys("abc", "ac"), strict=True, key_order=key_order)
    assert admitted(grammar, "abcx", range(4)) == set(expected.split())
    assert not grammar.check('{"a": 1, "b": 1, "b": 1, "c": 1}').accepted


@pytest.mark.parametrize(
    ("key_order", "expected"), [("auto", "abx axb bax"), ("any", "abx axb bax bxa xab xba")]
)
def test_undeclared_keys_follow_the_required_ones_unless_the_order_is_any(grammar_of, key_order, expected):
    assert admitted(grammar_of(keys("ab", "a"), key_order=key_order), "abx", [3]) == set(expected.split())


def test_counts_and_patterns_hold_in_any_order(grammar_of):
    schema = keys("a", "a", minProperties=2, maxProperties=2, patternProperties={"^x": {"type": "null"}})
    grammar = grammar_of(schema, key_order="any")
    assert admitted(grammar, "abcx", range(4)) == {"ab", "ba", "ac", "ca"}
    assert grammar.check('{"x1": null, "a": 1}').accepted


def test_more_keys_than_a_rule_can_track_move_but_never_repeat(grammar_of):
    names = [f"k{n}" for n in range(80)]
    grammar = grammar_of(keys(names, ["k5"]), strict=True)
    assert grammar.check(json.dumps(dict.fromkeys(reversed(names), 1))).accepted
    assert not grammar.check('{"k79": 1, "k5": 1, "k79": 1}').accepted
    required = grammar_of(keys(names, names), strict=True, key_order="any")
    assert required.check(json.dumps(dict.fromkeys([*names[1:], names[0]], 1))).accepted
    assert not required.check(json.dumps(dict.fromkeys(names[:-1], 1))).accepted


def test_a_required_key_is_forced_once_no_optional_one_is_left(grammar_of, vocabulary):
    guide = grammar_of(keys(["first", "note", "second"], ["first", "second"]), strict=True).guide()
    assert all(map(guide.accept, encode(vocabulary, '{"note": 1, "first": 2,')))
    assert decode(vocabulary, guide.forced_run().tokens).startswith(' "second":')
    guide.release()


def test_contains_is_in_the_mask(grammar_of, vocabulary):
    digit = {"type": "integer", "minimum": 0, "maximum": 9}
    schema = {"type": "array", "items": digit, "contains": {"const": 7}, "minContains": 2, "maxItems": 3}
    grammar = grammar_of(schema, whitespace="compact")
    assert grammar.checked_on_close == ()
    texts = {"[7,7]": True, "[7,1,7]": True, "[7,7,7]": True, "[7,1]": False, "[7,7,1,1]": False}
    assert {text: grammar.check(text).accepted for text in texts} == texts
    assert grammar.check("[1,2,7]").offset == 3
