import json
import re
from random import Random

import jsonschema_rs
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from formwork.grammar.constraints import Choice, Dfa, Ebnf, JsonSchema, Lark, Regex
from formwork.grammar.errors import ConstraintRefused
from formwork.grammar.protocols import Intervention
from tests.grammar.walks import decode, encode, generate, record, wandering, writing

TEXT = {"type": "string"}
STORY = record(title=TEXT, body=TEXT, stars={"type": "integer"})
SCHEMAS = {
    "story": STORY,
    "any": {},
    "recursive": record(name=TEXT, child={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
    "bounds": record(
        note={"type": "string", "minLength": 40},
        year={"type": "integer", "minimum": 1900},
        debt={"type": "number", "exclusiveMaximum": -2.5},
        rows={"type": "array", "minItems": 3, "items": record(a={"type": "boolean"})},
    ),
    "formats": record(**{name: {"type": "string", "format": name} for name in ("email", "date-time", "uri")}),
    "patterns": record(
        code={"type": "string", "pattern": r"^[A-Z]+-\d+$"}, mail={"type": "string", "pattern": r"^\S+@\S+$"}
    ),
    "unique": record(
        tags={"type": "array", "minItems": 3, "uniqueItems": True, "items": TEXT},
        ids={"type": "array", "minItems": 3, "uniqueItems": True, "items": {"type": "integer"}},
    ),
    "contains": {"type": "array", "items": TEXT, "contains": {"const": "admin"}},
    "contains object": {"type": "array", "contains": record(role={"const": "admin"}), "minContains": 2},
    "unique numbers": {"type": "array", "minItems": 3, "uniqueItems": True, "items": {"type": "number"}},
    "word": record(text={"type": "string", "pattern": "open sesame"}),
    "map": {"type": "object", "minProperties": 2, "additionalProperties": {"type": "integer"}},
}
PATTERNS = [
    r"[a-z]+@[a-z]+\.(com|org)",
    r"(\d+,)+end",
    r"([^\n]+\n){3}[^;]*;",
    r"(?s).*",
    r"(日本)+語",
    r".*sesame.*",
    r".*\d{3}.*(cat|horse).*",
]
LISTS = Ebnf('root ::= "(" item (" " item)* ")"\nitem ::= root | [a-z]+ | "\\"" [^"]* "\\""')


def closed(compiler, vocabulary, constraint, random, spare, coalesce):
    """A random reply whose limit is `spare` tokens above what the grammar says that it needs."""
    grammar = compiler.compile_now(constraint)
    try:
        grammar.guide(close_within=1).release()
        limit = 1 + spare
    except ConstraintRefused as refusal:
        limit = int(re.search(r"needs (\d+) tokens", str(refusal))[1]) + spare
    reply = generate(grammar.guide(limit), vocabulary, wandering(vocabulary, random), limit, coalesce)
    assert reply.stopped
    return decode(vocabulary, reply.tokens)


walks = given(random=st.randoms(use_true_random=True), spare=st.integers(0, 40), coalesce=st.booleans())


@pytest.mark.parametrize("name", SCHEMAS)
@settings(max_examples=4, phases=[Phase.generate])
@walks
def test_a_document_is_valid_within_its_limit(compiler, vocabulary, name, random, spare, coalesce):
    text = closed(compiler, vocabulary, JsonSchema(json.dumps(SCHEMAS[name])), random, spare, coalesce)
    jsonschema_rs.validate(SCHEMAS[name], json.loads(text), validate_formats=True)


@pytest.mark.parametrize("pattern", PATTERNS)
@settings(max_examples=4, phases=[Phase.generate])
@walks
def test_a_regex_is_matched_within_its_limit(compiler, vocabulary, pattern, random, spare, coalesce):
    assert re.fullmatch(pattern, closed(compiler, vocabulary, Regex(pattern), random, spare, coalesce))


@settings(max_examples=6, phases=[Phase.generate])
@walks
def test_a_grammar_is_met_within_its_limit(compiler, vocabulary, random, spare, coalesce):
    text = closed(compiler, vocabulary, LISTS, random, spare, coalesce)
    assert compiler.compile_now(LISTS).check(text).accepted


def test_a_dfa_ends_by_its_shortest_path(compiler, vocabulary):
    a, b, c = map(vocabulary.tokenizer.token_to_id, "abc")
    dfa = Dfa(0, frozenset({3}), ((0, a, 0), (0, b, 1), (1, b, 2), (2, b, 3), (0, c, 2)))
    guide = compiler.compile_now(dfa).guide(close_within=6)
    reply = generate(guide, vocabulary, lambda tokens, allowed: min(allowed), 6, coalesce=False)
    assert (decode(vocabulary, reply.tokens), reply.stopped) == ("aaacb", True)


def test_a_choice_ends_as_the_nearest_option_that_fits(compiler, vocabulary):
    long = "Yes, and here is the whole of the reason"
    guide = compiler.compile_now(Choice((long, "Yes, sure", "No"))).guide(close_within=5)
    reply = generate(guide, vocabulary, writing(vocabulary, long), 5)
    assert decode(vocabulary, reply.tokens) == "Yes, sure"


@pytest.mark.parametrize("coalesce", [True, False])
def test_only_a_reply_that_would_not_fit_is_changed(compiler, vocabulary, coalesce):
    text = json.dumps({"title": "Rain", "body": "It rained on the hills for days. " * 4, "stars": 5})
    length = len(encode(vocabulary, text)) + 1
    grammar = compiler.compile_now(JsonSchema(json.dumps(STORY), strict=True))

    def reply_within(limit):
        reply = generate(grammar.guide(limit), vocabulary, writing(vocabulary, text), limit, coalesce)
        return decode(vocabulary, reply.tokens), reply.cut_short

    assert reply_within(length) == (text, False)
    shortened, cut_short = reply_within(length - 12)
    assert cut_short
    assert json.loads(shortened)["body"].startswith("It rained on the hills for days. " * 2)


def test_closing_reports_the_value_that_it_cut_and_those_that_it_made_up(compiler, vocabulary):
    text = json.dumps({"title": "Rain", "body": "It rained on the hills for days. " * 4, "stars": 5})
    guide = compiler.compile_now(JsonSchema(json.dumps(STORY), strict=True)).guide(30)
    reply = generate(guide, vocabulary, writing(vocabulary, text), 30)
    assert reply.interventions == (Intervention("/body", "closed"), Intervention("/stars", "closed"))


def test_the_shortest_alternative_is_found_before_refusing(compiler, vocabulary):
    schema = record(mood={"enum": ["a very long winded way to say that all is well", "ok"]})
    grammar = compiler.compile_now(JsonSchema(json.dumps(schema), strict=True))
    needed = len(encode(vocabulary, '{"mood":"ok"}')) + 1
    grammar.guide(close_within=needed).release()
    with pytest.raises(ConstraintRefused, match=f"needs {needed} tokens .* the limit is {needed - 1}"):
        grammar.guide(close_within=needed - 1)


def test_a_constraint_with_no_ending_in_reach_is_refused(compiler):
    grammar = compiler.compile_now(Lark("start: /(?s:.*)open sesame/"))
    held = compiler.stats.matchers_checked_out
    with pytest.raises(ConstraintRefused, match="can't be guaranteed"):
        grammar.guide(close_within=100)
    assert compiler.stats.matchers_checked_out == held


@pytest.mark.parametrize(
    "options",
    [{"key_order": "any"}, {"whitespace": "indent"}, {"key_order": "any", "whitespace": "indent"}],
    ids=str,
)
def test_an_open_object_can_be_closed_in_any_order_and_layout(compiler, vocabulary, options):
    schema = record(
        ok={"type": "boolean"}, rows={"type": "array", "items": record(n={"type": "integer"}), "minItems": 1}
    )
    grammar = compiler.compile_now(JsonSchema(json.dumps(schema), **options))
    for seed in range(4):
        reply = generate(grammar.guide(48), vocabulary, wandering(vocabulary, Random(seed)), 48)
        assert grammar.check(decode(vocabulary, reply.tokens)).accepted
