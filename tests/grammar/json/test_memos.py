"""A guide that answers from what earlier replies asked, against one that always asks its matcher."""

import json
from random import Random

import pytest

from formwork.grammar.guides import memos
from formwork.grammar.guides.checked import CheckedGuide
from formwork.grammar.guides.layout import Layout
from formwork.grammar.guides.matching import MatcherGuide
from formwork.grammar.guides.passages import Passages
from formwork.grammar.vocabulary.tokens import legal_tokens
from tests.grammar.walks import generate, legal, record, wandering, writing

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
SOURCE = 'Ada wrote "notes" in 1843.'
SCHEMAS = {
    "scalars": record(a=STRING, b=INTEGER, c={"type": ["number", "null"]}, d={"enum": ["x", "xy", 1, 12]}),
    "optional keys": {"type": "object", "properties": {"a": STRING, "ab": INTEGER}, "required": ["ab"]},
    "bounds": record(a={**STRING, "maxLength": 3}, b={**INTEGER, "maximum": 120}, c={"pattern": "^a+b$"}),
    "arrays": {"type": "array", "prefixItems": [INTEGER], "items": record(a=INTEGER), "maxItems": 3},
    "unions": {"anyOf": [record(kind={"const": "a"}, a=INTEGER), record(kind={"const": "b"}, a=STRING)]},
    "sets": {"type": "array", "items": {"enum": ["x", "xy", "z"]}, "uniqueItems": True},
    "maps": {"type": "object", "additionalProperties": INTEGER, "maxProperties": 2},
    "quotes": record(a={**STRING, "x-quote": True}, b={"type": "array", "items": {"type": "boolean"}}),
}


def walk_beside_a_plain_guide(grammar, vocabulary, random, steps=40):
    guide = grammar.plain_guide(Passages(SOURCE))
    plain = CheckedGuide(grammar.pool, grammar.backends, grammar.checker, Layout(), Passages(SOURCE))
    choose = wandering(vocabulary, random)
    for _ in range(steps):
        allowed, run = legal(plain, vocabulary), plain.forced_run()
        assert guide.forced_run() == run, bytes(plain.text)
        assert legal(guide, vocabulary) == allowed, bytes(plain.text)
        if (known := guide.known_mask()) is not None:
            assert allowed and set(legal_tokens(known)) == set(allowed), bytes(plain.text)
        assert (guide.value(), guide.settled) == (plain.value(), plain.settled), bytes(plain.text)
        if not allowed:
            break
        for token in (random.random() < 0.7 and run.tokens) or [choose(plain.tokens, allowed)]:
            assert guide.accept(token) == plain.accept(token), bytes(plain.text)
        if plain.has_stopped:
            break
        if random.random() < 0.1:
            position = max(len(plain.tokens) - 2, 0)
            guide.truncate(position)
            plain.truncate(position)
    guide.release()
    plain.release()


@pytest.mark.parametrize("name", SCHEMAS)
def test_masks_and_forced_runs_are_the_matchers_own(grammar_of, vocabulary, name):
    grammar = grammar_of(SCHEMAS[name])
    for seed in range(6):
        walk_beside_a_plain_guide(grammar, vocabulary, Random(seed))


def test_they_stay_so_when_the_memos_outgrow_their_room(grammar_of, vocabulary, monkeypatch):
    monkeypatch.setattr(memos, "MAX_BYTES", 20_000)
    for seed in range(3):
        walk_beside_a_plain_guide(grammar_of(SCHEMAS["scalars"]), vocabulary, Random(seed))


def test_a_later_reply_with_other_values_asks_for_no_mask(grammar_of, vocabulary, monkeypatch):
    grammar, asked = grammar_of(record(shop=STRING, total=INTEGER)), []
    fill = MatcherGuide.fill_matcher_mask
    monkeypatch.setattr(MatcherGuide, "fill_matcher_mask", lambda *given: asked.append(fill(*given)))

    def masks_asked(text):
        asked.clear()
        assert generate(grammar.plain_guide(None), vocabulary, writing(vocabulary, text), 50).stopped
        return len(asked)

    assert masks_asked('{"shop": "Corner Books", "total": 12}') > 0
    assert masks_asked('{"shop": "Another longer name", "total": 97}') == 0


def test_the_keys_of_a_large_map_are_not_kept(grammar_of):
    grammar = grammar_of({"type": "object"})
    store = memos.memos_for(grammar.backends)
    assert grammar.check(json.dumps({f"key {number}": 1 for number in range(300)})).accepted
    keys = [key for identity, key in store._memos if identity is grammar.checker.identity]
    assert keys and not any("key 200" in str(key) for key in keys)
