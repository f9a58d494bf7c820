import json
import re
from random import Random

import pytest

from formwork.grammar.errors import ConstraintRefused, ConstraintUnmet
from formwork.grammar.guides.passages import Passages
from tests.grammar.walks import decode, encode, generate, legal, record, wandering, writing

TEXT = {"type": "string"}
QUOTE = TEXT | {"x-quote": True}
SOURCE = (
    'Ida  Nyström\r\n\tpaid 12.50 for "Tea\\Cake" in 東京都, 👍🏽 on 2026-03-03. Ref AB-1234 or ab-12345.'
)
FLAT = " ".join(SOURCE.split())


def text_of(value):
    return json.dumps(value, ensure_ascii=False)


@pytest.mark.parametrize("value", ["Ida", "Nyström paid", "12.50", '"Tea\\Cake"', "京", "京都, 👍🏽", FLAT])
def test_a_passage_is_admitted(grammar_of, value):
    assert grammar_of(QUOTE).check(text_of(value), SOURCE).accepted


@pytest.mark.parametrize(
    "value", ["", "Oslo", "ida", "Nystr", "ström", "Ida ", " paid", "Ida paid", "2.50", "👍"]
)
def test_anything_else_is_rejected(grammar_of, value):
    assert not grammar_of(QUOTE).check(text_of(value), SOURCE).accepted
    assert grammar_of(QUOTE).check(text_of(value)).accepted


@pytest.mark.parametrize(
    ("schema", "fits"),
    [
        ({}, bool),
        ({"minLength": 20, "maxLength": 24}, lambda value: 20 <= len(value) <= 24),
        ({"maxLength": 2}, lambda value: len(value) <= 2),
        ({"pattern": r"^[A-Z]+-\d+$"}, "AB-1234".__eq__),
        ({"pattern": r"\d{5}"}, re.compile(r"\d{5}").search),
        ({"format": "date"}, "2026-03-03".__eq__),
    ],
)
def test_random_tokens_give_a_passage_that_meets_the_other_keywords(grammar_of, vocabulary, schema, fits):
    grammar = grammar_of(
        record(a=QUOTE | schema, b={"type": "array", "items": QUOTE, "maxItems": 2}), strict=True
    )
    for seed in range(6):
        reply = generate(
            grammar.guide(source=SOURCE), vocabulary, wandering(vocabulary, Random(seed)), 400, seed % 2
        )
        document = json.loads(decode(vocabulary, reply.tokens))
        assert fits(document["a"])
        assert all(value and value in FLAT for value in [document["a"], *document["b"]])


def test_quote_covers_plain_strings_only(grammar_of):
    exempt = {
        "listed": {"enum": ["x", {"k": "x"}]},
        "format": TEXT | {"format": "colour"},
        "pattern": TEXT | {"pattern": "x"},
        "off": TEXT | {"x-quote": False},
    }
    grammar = grammar_of({"type": "object", "properties": exempt | {"plain": TEXT}}, quote=True)
    for document in (
        dict.fromkeys(exempt, "x") | {"plain": "Ida"},
        {"listed": {"k": "x"}},
        {"more": ["Ida"]},
    ):
        assert grammar.check(text_of(document), SOURCE).accepted
    for document in ({"plain": "x"}, {"more": ["x"]}):
        assert not grammar.check(text_of(document), SOURCE).accepted


def test_a_quote_holds_in_a_union_before_its_discriminator(grammar_of):
    branches = [record(item=record(text=QUOTE), kind={"const": kind}) for kind in "ab"]
    grammar = grammar_of({"anyOf": branches})
    assert grammar.check('{"item": {"text": "Ida"}, "kind": "b"}', SOURCE).accepted
    assert not grammar.check('{"item": {"text": "Eva"}, "kind": "b"}', SOURCE).accepted


def test_null_and_listed_strings_stay_possible(grammar_of):
    grammar = grammar_of({"anyOf": [QUOTE, {"enum": ["unknown", None]}]})
    verdicts = [grammar.check(text, SOURCE).accepted for text in ('"Ida"', '"unknown"', "null", '"unk"')]
    assert verdicts == [True, True, True, False]


def test_with_no_passage_that_fits_the_value_is_null_or_the_reply_fails(grammar_of, vocabulary):
    def reply(schema, source):
        guide = grammar_of(record(a=schema), strict=True).guide(source=source)
        return json.loads(
            decode(vocabulary, generate(guide, vocabulary, wandering(vocabulary, Random(0)), 99).tokens)
        )

    assert reply(QUOTE | {"pattern": "^z+$", "type": ["string", "null"]}, SOURCE) == {"a": None}
    assert reply(QUOTE, " ") == {"a": ""}
    with pytest.raises(ConstraintUnmet, match='No passage of the source fits the quote at "/a"'):
        reply(QUOTE | {"pattern": "^z+$"}, SOURCE)


def test_the_rest_of_a_word_is_forced_and_the_rest_of_the_passage_is_a_draft(grammar_of, vocabulary):
    source = "We met Ingeborg Nyström there."
    guide = grammar_of(record(who=QUOTE | {"type": ["string", "null"]})).guide(source=source)
    assert all(map(guide.accept, encode(vocabulary, '{"who":')))
    assert guide.value() == ("/who", b"", (b"null",), False, True, None, True)
    assert all(map(guide.accept, encode(vocabulary, ' "In')))
    assert decode(vocabulary, guide.forced_run().tokens) == "geborg"
    assert guide.draft().decode() == "geborg Nyström there."
    guide.release()


@pytest.mark.parametrize(
    "keyword", [{}, {"uniqueItems": True}, {"contains": TEXT}, {"not": {"const": [None]}}]
)
def test_an_item_is_independent_unless_the_array_relates_its_items(grammar_of, vocabulary, keyword):
    guide = grammar_of({"type": "array", "items": {"type": ["string", "null"]}} | keyword).guide()
    assert guide.accept(*encode(vocabulary, "["))
    assert guide.value().is_independent == (not keyword)
    guide.release()


def test_a_quote_takes_fewer_samples_than_a_free_string(grammar_of, vocabulary):
    name = "Ingeborg Nyström of Ljubljana"

    def samples(schema):
        guide = grammar_of(record(who=schema), strict=True).guide(source=f"We met {name} there.")
        return generate(guide, vocabulary, writing(vocabulary, text_of({"who": name})), 50).sampled

    assert samples(QUOTE) <= samples(TEXT) - 5


def test_sources_share_a_grammar_and_a_long_repetitive_one_is_told_apart(grammar_of, vocabulary):
    grammar, stem = grammar_of(QUOTE), "word " * 40
    assert grammar.check(f'"{stem}two"', f"{stem}one {stem}two").accepted
    assert not grammar.check(f'"{stem}two"', f"{stem}one two").accepted
    guide = grammar.plain_guide(Passages("ab"))
    assert guide.accept(encode(vocabulary, '"')[0])
    assert {vocabulary.pieces[token] for token in legal(guide, vocabulary)} == {b"a", b"ab"}
    guide.release()


def test_a_closed_reply_still_quotes(grammar_of, vocabulary):
    grammar = grammar_of(record(a=QUOTE, b=QUOTE | {"minLength": 9}), strict=True)
    guide = grammar.guide(24, SOURCE)
    reply = generate(guide, vocabulary, writing(vocabulary, text_of({"a": FLAT, "b": FLAT})), 24)
    assert reply.cut_short
    assert grammar.check(decode(vocabulary, reply.tokens), SOURCE).accepted


@pytest.mark.parametrize("schema", [{"type": "integer"}, {"enum": ["a"]}, {"type": "array"}])
def test_a_quote_that_could_not_be_enforced_is_refused(grammar_of, schema):
    with pytest.raises(ConstraintRefused, match='"/properties/a/x-quote" applies to no string'):
        grammar_of(record(a=schema | {"x-quote": True}))


@pytest.mark.parametrize(
    ("source", "passage"),
    [
        ("내일 부산에서 회의", "부산"),
        ("سافرت بالقاهرة", "القاهرة"),
        ("גר בחיפה", "חיפה"),
        ("It weighs 12kg", "12"),
        ("RM45", "45"),
    ],
)
def test_a_passage_may_leave_out_a_particle_or_a_unit(grammar_of, source, passage):
    assert grammar_of(QUOTE).check(json.dumps(passage, ensure_ascii=False), source).accepted
