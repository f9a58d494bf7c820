"""A model that means the right value in the wrong form, under a guide that repairs it."""

import json

import pytest

from formwork.grammar.protocols import Intervention
from tests.grammar.walks import decode, encode, generate, legal, meaning, record

TEXT = {"type": "string"}
DATE = TEXT | {"format": "date"}
NUMBER = {"type": "number"}
STATUS = {"enum": ["done", "in_progress", "blocked"]}


@pytest.fixture(params=[True, False], ids=["forced runs", "masks alone"])
def reply_to(request, grammar_of, vocabulary):
    def reply_to(schema, *values, source="", limit=None, descriptions=()):
        """The model tries each of the values' texts, for the key `a`."""
        grammar = grammar_of(record(a=schema, z={"const": 0}), strict=True)
        model = meaning(vocabulary, *(f'{{"a": {value}, "z": 0}}' for value in values))
        guide = grammar.guide(limit, source, descriptions=descriptions)
        reply = generate(guide, vocabulary, model, limit or 900, request.param)
        reply.value = json.loads(decode(vocabulary, reply.tokens))["a"]
        return reply

    return reply_to


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (DATE, '"3 March 2026"', "2026-03-03"),
        (DATE, '"14.02.2026"', "2026-02-14"),
        (DATE, '"July 7, 2026"', "2026-07-07"),
        (DATE | {"type": ["string", "null"]}, '"N/A"', None),
        (TEXT | {"format": "time"}, '"10:30 PM UTC"', "22:30:00Z"),
        (TEXT | {"pattern": r"^\d\d:\d\d$"}, '"10:30 PM"', "22:30"),
        (NUMBER, "1,234.50", 1234.5),
        (NUMBER, "1.234,50", 1234.5),
        (NUMBER, "$1,200", 1200),
        (NUMBER, '"12,50 EUR"', 12.5),
        ({"type": "integer"}, "007", 7),
        ({"type": ["integer", "null"]}, '"unknown"', None),
        (STATUS, '"In Progress"', "in_progress"),
        (STATUS, '"Currently blocked"', "blocked"),
    ],
)
def test_a_value_is_put_in_form_and_reported(reply_to, schema, written, value):
    reply = reply_to(schema, written, source=f"It says {written}.")
    assert reply.value == value
    assert reply.interventions == (Intervention("/a", "rewritten", written.strip('"')),)


@pytest.mark.parametrize("second", ["2026-03-04", "2026-04-03"])
def test_the_model_chooses_among_the_readings_of_an_ambiguous_date(reply_to, second):
    assert reply_to(DATE, '"03/04/2026"', f'"{second}"').value == second


def test_an_unreadable_value_is_written_again_under_the_mask(reply_to):
    reply = reply_to(STATUS, '"Finished"', '"done"')
    assert (reply.value, reply.interventions) == ("done", (Intervention("/a", "rewritten", "Finished"),))


def test_a_reading_that_breaks_the_schema_is_not_written(reply_to):
    reply = reply_to({"type": "integer", "maximum": 99}, '"1,234"')
    assert reply.value <= 99
    assert reply.interventions


@pytest.mark.parametrize(
    ("schema", "written"), [(DATE, '"2026-03-03"'), (NUMBER, "12.5"), (STATUS, '"in_progress"')]
)
def test_a_value_in_form_takes_no_more_samples_than_without_repairs(grammar_of, vocabulary, schema, written):
    grammar = grammar_of(record(a=schema, b=TEXT), strict=True)
    model = meaning(vocabulary, f'{{"a": {written}, "b": "x"}}')
    repaired = generate(grammar.guide(source=f"It says {written}."), vocabulary, model, 50)
    assert vars(repaired) == vars(generate(grammar.plain_guide(None), vocabulary, model, 50))


DESCRIPTIONS = ("Country", "The name of the business that sent it, as printed.")


@pytest.mark.parametrize("limit", [None, 60])
@pytest.mark.parametrize("echo", ["country", DESCRIPTIONS[1], "The name of the business"])
def test_a_description_is_not_a_value(reply_to, echo, limit):
    asked = {"source": "From The Body Shop.", "descriptions": DESCRIPTIONS, "limit": limit}
    reply = reply_to(TEXT, f'"{echo}"', '"The Body Shop"', **asked)
    assert (reply.value, reply.interventions) == ("The Body Shop", (Intervention("/a", "rewritten", echo),))
    reply = reply_to({"type": ["string", "null"]}, f'"{echo}"', **asked)
    assert (reply.value, reply.interventions) == (None, (Intervention("/a", "nulled", echo),))


@pytest.mark.parametrize(
    ("schema", "value", "source"),
    [
        (TEXT, "Country", "She sings country."),
        (TEXT, "The name", ""),
        (TEXT, "Country Life", ""),
        ({"enum": ["Country", "Rock"]}, "Country", ""),
        (TEXT | {"pattern": "^Country$"}, "Country", ""),
    ],
)
def test_a_value_may_resemble_a_description(reply_to, schema, value, source):
    reply = reply_to(schema, f'"{value}"', source=source, descriptions=DESCRIPTIONS)
    assert (reply.value, reply.interventions) == (value, ())


def test_only_the_mask_is_wider(grammar_of, vocabulary):
    assert not grammar_of(DATE).check('"3 March 2026"').accepted
    guide, (month,) = grammar_of(DATE).guide(), encode(vocabulary, " March")
    assert all(map(guide.accept, encode(vocabulary, '"3')))
    before = legal(guide, vocabulary)
    assert guide.accept(month)
    assert (guide.conforming, guide.settled) == (2, 0)
    guide.truncate(2)
    assert legal(guide, vocabulary) == before
    guide.release()


@pytest.mark.parametrize("limit", range(14, 24))
def test_a_rewrite_keeps_within_a_closing_limit(reply_to, limit):
    reply = reply_to(
        {"enum": ["a", "b"]}, '"well, it could be one or the other, but let us say b"', limit=limit
    )
    assert reply.stopped


@pytest.mark.parametrize("schema", [TEXT, TEXT | {"x-quote": True}])
@pytest.mark.parametrize(
    "sentence",
    ['Press the "Save" button and close it.', 'She said "no", and left', 'A 27" screen', 'Type "yes"'],
)
def test_a_string_goes_on_past_an_inner_quote(reply_to, schema, sentence):
    escaped = [sentence.replace('"', '\\"', count) for count in range(3)]
    reply = reply_to(schema, *(f'"{text}"' for text in escaped), source=f"Repeat: {sentence} ")
    assert reply.value == sentence
    assert [(done.pointer, done.kind) for done in reply.interventions] == [("/a", "rewritten")]


@pytest.mark.parametrize(
    ("tries", "value"),
    [
        (['"Indian food"', '"indian food"'], "indian food"),
        (['"Elm Road, Leeds"', '"Elm Road Leeds"'], "Elm Road Leeds"),
        (['"Elm Road\\nLeeds"', '"Elm Road Leeds"'], "Elm Road Leeds"),
        (['"Elm, Road"', '"Elm"'], "Elm"),
    ],
)
def test_a_quote_follows_the_model_through_another_case_or_a_line_break(reply_to, tries, value):
    hurried = [*tries[:1], '"Elm Road"', '"at"'] if value != "Elm" else []
    reply = reply_to(
        TEXT | {"x-quote": True}, *hurried, *tries, source="Get indian food at Elm Road\r\n  Leeds"
    )
    assert reply.value == value
    assert len(reply.interventions) == bool(hurried)


def test_a_stop_token_never_ends_a_reply_in_a_free_value(grammar_of, vocabulary):
    reply = generate(grammar_of(NUMBER).guide(), vocabulary, meaning(vocabulary, "$", "7"), 9)
    assert decode(vocabulary, reply.tokens) == "7"


def test_a_value_that_the_source_has_in_quotes_ends_at_its_quote(reply_to):
    reply = reply_to(TEXT, '"notes.txt"', source='Open "notes.txt" now')
    assert (reply.value, reply.interventions) == ("notes.txt", ())


def array(items, **more):
    return {"type": "array", "items": items} | more


@pytest.mark.parametrize(
    ("schema", "items", "source", "kept"),
    [
        (array(STATUS), ["done"] + ["blocked"] * 40, "", ["done", "blocked"]),
        (array(TEXT), ["red", "green"] * 20, "", ["red", "green"]),
        (array(TEXT), ["tea"] * 40, "tea, tea and tea", ["tea"] * 3),
        (array(STATUS, minItems=4), ["blocked"] * 40, "", ["blocked"] * 4),
        (array(record(name=TEXT, n=NUMBER)), [{"name": "Ida", "n": 1}] * 12, "", [{"name": "Ida", "n": 1}]),
        (array(NUMBER), [7] * 80, "", [7]),
    ],
)
def test_a_loop_is_ended_and_reported(reply_to, schema, items, source, kept):
    reply = reply_to(schema, json.dumps(items), source=source)
    assert (reply.value, reply.interventions) == (kept, (Intervention("/a", "loop_ended"),))


@pytest.mark.parametrize(
    ("schema", "source"),
    [
        (array(TEXT, minItems=20), ""),
        (array(TEXT), "blocked " * 20),
        (array(TEXT), "Say it 20 times."),
        (array(TEXT), "Say it twenty times."),
        (array(STATUS), "The next ticket\n" * 20),
    ],
)
def test_repeats_that_are_called_for_are_kept(reply_to, schema, source):
    reply = reply_to(schema, json.dumps(["blocked"] * 20), source=source)
    assert (reply.value, reply.interventions) == (["blocked"] * 20, ())


def test_repairs_inside_a_loop_go_with_it(reply_to):
    tries = [json.dumps(["blocked"] * count + ["Blocked"]) for count in range(40)]
    reply = reply_to(array(STATUS), *tries)
    assert [done.pointer for done in reply.interventions] == ["/a/0", "/a"]


@pytest.mark.parametrize(
    ("value", "source", "kept"), [("x", "", 9), (None, "", 32), ("x", " k".join(map(str, range(-1, 50))), 50)]
)
def test_a_record_ends_where_it_only_gains_made_up_keys(grammar_of, vocabulary, value, source, kept):
    document = {"a": 0} | {f"k{n}": value or n + 1 for n in range(50)}
    guide = grammar_of(record(a=NUMBER)).guide(source=source)
    reply = generate(guide, vocabulary, meaning(vocabulary, json.dumps(document)), 900)
    assert len(json.loads(decode(vocabulary, reply.tokens))) == 1 + kept
    assert reply.interventions == ((Intervention("", "loop_ended"),) if kept < 50 else ())


def test_check_admits_a_loop(grammar_of):
    assert grammar_of(array(TEXT)).check(json.dumps(["again"] * 40), "").accepted
