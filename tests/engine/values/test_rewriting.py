"""A model that means a value in another form than the schema's."""

import json

import pytest

from formwork.grammar.constraints import JsonSchema, Tool, ToolCalls
from formwork.grammar.protocols import Intervention
from tests.engine.values.writing import DATE, NUMBER, STATUS, TEXT, write
from tests.grammar.walks import meaning, record

INTEGER = {"type": "integer"}
CLOCK = TEXT | {"pattern": r"^\d\d:\d\d$"}
DECIMAL = TEXT | {"pattern": r"^-?[0-9]+(\.[0-9]+)?$"}
QUOTE = TEXT | {"x-quote": True}


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (DATE, '"3 March 2026"', "2026-03-03"),
        (DATE, '"3. März 2026"', "2026-03-03"),
        (DATE, '"14.02.2026"', "2026-02-14"),
        (DATE, '"July 7, 2026"', "2026-07-07"),
        (TEXT | {"format": "date-time"}, '"3 March 2026 3pm UTC+2"', "2026-03-03T15:00:00+02:00"),
        (TEXT | {"format": "time"}, '"10:30 PM UTC"', "22:30:00Z"),
        (CLOCK, '"10:30 PM"', "22:30"),
        (NUMBER, "1,234.50", 1234.5),
        (NUMBER, "1.234,50", 1234.5),
        (NUMBER, "$1,250.50", 1250.5),
        (NUMBER, '"12,50 EUR"', 12.5),
        (NUMBER, "($1,250.00)", -1250),
        (NUMBER, "1.250,00-", -1250),
        (NUMBER, "1,5 Mio. Euro", 1_500_000),
        (NUMBER, '"1.2万"', 12_000),
        (NUMBER, "$2.5M", 2_500_000),
        (INTEGER, "007", 7),
        (INTEGER, '"1,459"', 1459),
        (DECIMAL, '"$1,250.50"', "1250.50"),
        (DECIMAL, '"1,250.50"', "1250.50"),
        (DECIMAL, "1250.50", "1250.50"),
        (DECIMAL, "-1.250", "-1.250"),
        (DECIMAL, "1,250.50", "1250.50"),
        (STATUS, '"In Progress"', "in_progress"),
        ({"enum": ["a+", "b+", "b-"]}, '"B-"', "b-"),
    ],
)
def test_a_value_is_put_in_form_and_reported(reply_to, schema, written, value):
    reply = reply_to(schema, written, source=f"It says {written}.")
    assert reply.value == value
    assert reply.interventions == (Intervention("/a", "rewritten", written.strip('"')),)


@pytest.mark.parametrize(
    ("schema", "written", "second"),
    [
        (DATE, "03/04/2026", "2026-03-04"),
        (DATE, "03/04/2026", "2026-04-03"),
        (DATE, "03/15/68", "1968-03-15"),
        (DATE, "03/15/68", "2068-03-15"),
        (NUMBER, "1,459", 1459),
        (NUMBER, "1,459", 1.459),
    ],
)
def test_the_model_chooses_among_readings(reply_to, schema, written, second):
    reply = reply_to(schema, f'"{written}"', json.dumps(second))
    assert (reply.value, reply.interventions) == (second, (Intervention("/a", "rewritten", written),))


@pytest.mark.parametrize(
    ("schema", "written", "locale", "value"),
    [
        (DATE, "03/04/2026", "en-US", "2026-03-04"),
        (DATE, "03/04/2026", "de-DE", "2026-04-03"),
        (NUMBER, "1,459", "en-US", 1459),
        (NUMBER, "1,459", "de-DE", 1.459),
    ],
)
def test_a_locale_settles_the_reading(reply_to, schema, written, locale, value):
    assert reply_to(schema, f'"{written}"', locale=locale).value == value


@pytest.mark.parametrize(
    ("schema", "written", "second"),
    [
        ({"enum": ["settled", "open"]}, '"yet to be settled"', "open"),
        ({"enum": ["pago", "aberto"]}, '"não pago"', "aberto"),
        ({"enum": ["o+", "a+"]}, '"O-"', "a+"),
        ({"enum": ["A+", "B+"]}, '"B-"', "B+"),
        ({"enum": [">18", "child"]}, '"under 18"', "child"),
        ({"enum": ["C", "Java"]}, '"C++"', "C"),
        ({"enum": ["paid", "open"]}, '"paid in part"', "paid"),
        ({"enum": ["business", "economy"]}, '"business class"', "business"),
        ({"enum": ["Guinea", "Kenya"]}, '"Guinea-Bissau"', "Guinea"),
        ({"enum": ["South Africa", "Kenya"]}, '"South Sudan"', "South Africa"),
        ({"enum": ["Sudan", "Kenya"]}, '"South Sudan"', "Kenya"),
        ({"enum": ["MW", "kW"]}, '"mW"', "kW"),
        ({"enum": ["ano", "mes"]}, '"Año"', "mes"),
        (DATE, '"8-11 October 2027"', "2027-10-08"),
        (DATE, '"3 March"', "2031-03-03"),
        (DATE, '"3 March 2026, 14:30"', "2026-03-03"),
        (DATE, '""', "2026-01-05"),
        (DATE, '"next week"', "2026-01-05"),
        (TEXT | {"format": "time"}, '"9:00-11:00"', "09:00:00Z"),
        (NUMBER, '"50 cents"', 0.5),
        (NUMBER, "50 cents", 50),
        (NUMBER, "<5", 4),
        (NUMBER, '"3 to 5"', 3),
        (INTEGER | {"maximum": 99}, '"1,234"', 12),
        (INTEGER | {"type": ["integer", "null"]}, '"unbekannt"', None),
    ],
)
def test_what_would_lose_something_is_left_to_the_model_as_a_mismatch(reply_to, schema, written, second):
    reply = reply_to(schema, written, json.dumps(second), source=f"It says {written}.")
    assert (reply.value, reply.interventions) == (
        second,
        (Intervention("/a", "mismatch", written.strip('"')),),
    )


@pytest.mark.parametrize("written", ["2 * Math.PI", "1/2", "12%", "3-5"])
def test_a_number_that_goes_on_is_a_mismatch_whatever_the_source_has(reply_to, written):
    assert reply_to(NUMBER, written).interventions == (Intervention("/a", "mismatch", written),)


def test_a_reading_that_fails_a_value_check_is_a_mismatch(reply_to):
    reply = reply_to({"type": "array", "items": STATUS, "uniqueItems": True}, '["done", "Done"]')
    assert len(set(reply.value)) == len(reply.value)
    assert {done.kind for done in reply.interventions} == {"mismatch"}


@pytest.mark.parametrize(
    ("schema", "written"), [(DATE, '"2026-03-03"'), (NUMBER, "12.5"), (STATUS, '"in_progress"')]
)
def test_a_value_in_form_takes_no_more_samples_than_without_repairs(reply_to, schema, written):
    asked = {"source": f"It says {written} today."}
    assert vars(reply_to(schema, written, **asked)) == vars(reply_to(schema, written, repair=False, **asked))


@pytest.mark.parametrize("limit", range(14, 24))
def test_a_rewrite_keeps_within_a_closing_limit(reply_to, limit):
    rambling = '"well, it could be one or the other, but let us say b"'
    assert reply_to({"enum": ["a", "b"]}, rambling, max_tokens=limit, close_on_length=True).stopped


@pytest.mark.parametrize("limit", range(5, 12))
def test_a_reply_that_is_cut_off_has_only_text_in_form(reply_to, limit):
    text = reply_to(STATUS, '"Done, or so they said at the time"', '"done"', max_tokens=limit).text
    assert '{"a": "done", "z": 0}'.startswith(text)


def test_a_start_that_the_request_wrote_stays(compiler, vocabulary):
    model = meaning(vocabulary, ' March 2026"}')
    reply = write(compiler, vocabulary, record(a=DATE), model, written='{"a": "3')
    assert json.loads('{"a": "3' + reply.text)["a"].startswith("3")
    assert reply.interventions == (Intervention("/a", "mismatch", "3 March 2026"),)


def test_a_stop_token_never_ends_a_reply_in_a_free_value(compiler, vocabulary):
    assert write(compiler, vocabulary, NUMBER, meaning(vocabulary, "$", "7")).text == "7"


@pytest.mark.parametrize("schema", [TEXT, QUOTE])
@pytest.mark.parametrize(
    "sentence",
    ['Press the "Save" button and close it.', 'She said "no", and left', 'A 27" screen', 'Type "yes"'],
)
def test_a_string_goes_on_past_an_inner_quote(reply_to, schema, sentence):
    escaped = [sentence.replace('"', '\\"', count) for count in range(3)]
    reply = reply_to(schema, *(f'"{text}"' for text in escaped), source=f"Repeat: {sentence} ")
    assert (reply.value, reply.interventions) == (sentence, (Intervention("/a", "rewritten", sentence),))


def test_a_value_that_the_source_has_in_quotes_ends_at_its_quote(reply_to):
    reply = reply_to(TEXT, '"notes.txt"', source='Open "notes.txt" now')
    assert (reply.value, reply.interventions) == ("notes.txt", ())


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("Indian food", "indian food"),
        ("Elm Road, Leeds", "Elm Road Leeds"),
        ("Elm Road\nLeeds", "Elm Road Leeds"),
    ],
)
def test_a_quote_follows_the_model_through_another_case_or_a_line_break(reply_to, written, value):
    tries = map(json.dumps, (written, "Elm Road", "at", value))
    reply = reply_to(QUOTE, *tries, source="Get indian food at Elm Road\r\n  Leeds")
    assert (reply.value, reply.interventions) == (value, (Intervention("/a", "rewritten", written),))


@pytest.mark.parametrize(
    ("written", "value"),
    [("straße", "STRASSE"), ("gr\\u00fcn", "GRÜN"), ("москва", "МОСКВА"), ("iPhone", "IPHONE")],
)
def test_a_word_in_another_case_is_compared_by_its_characters(reply_to, written, value):
    reply = reply_to(QUOTE, f'"{written}"', f'"{value}"', source=f"At {value} now")
    original = json.loads(f'"{written}"')
    assert (reply.value, reply.interventions) == (value, (Intervention("/a", "rewritten", original),))


def test_a_word_that_only_starts_like_the_sources_is_not_rewritten(reply_to):
    reply = reply_to(QUOTE, '"Mexican"', '"table"', source="A table in ME")
    assert (reply.value, reply.interventions) == ("table", ())


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"enum": ["Kiel", "Köln", "Koblenz"]}, "Köln"),
        ({"enum": ["Oslo", "Örebro"]}, "Örebro"),
        ({"enum": ["北京市海淀区中关村大街", "上海"]}, "北京市海淀区中关村大街"),
        ({"enum": ["👍", "👎"]}, "👎"),
        (QUOTE, "Köln"),
        (TEXT | {"pattern": "^[A-Za-zö]+$"}, "Köln"),
    ],
)
def test_a_needless_escape_is_only_a_spelling(reply_to, schema, value):
    tries = json.dumps(value), '"Koblenz"', json.dumps(value, ensure_ascii=False)
    reply = reply_to(schema, *tries, source="Koblenz or Köln?")
    assert (reply.value, reply.interventions) == (value, ())


@pytest.mark.parametrize("spaces", range(12))
def test_a_value_is_rewritten_after_all_the_whitespace_that_is_allowed(compiler, vocabulary, spaces):
    tries = ['{"a":' + " " * count + '"$1,250.50"}' for count in range(spaces, -1, -1)]
    reply = write(compiler, vocabulary, record(a=DECIMAL), meaning(vocabulary, *tries))
    assert json.loads(reply.text) == {"a": "1250.50"}


def test_a_space_before_a_rewritten_value_stays_out_of_a_compact_layout(compiler, vocabulary):
    constraint = JsonSchema(json.dumps(record(a=NUMBER)), whitespace="compact")
    reply = write(compiler, vocabulary, constraint, meaning(vocabulary, '{"a": $1,250.50}'))
    assert (reply.text, reply.interventions[0].kind) == ('{"a":1250.50}', "rewritten")


def test_an_argument_of_a_call_is_rewritten(compiler, vocabulary):
    tool = Tool("pay", json.dumps(record(amount=NUMBER)))
    call = '<tool_call>\n{"name": "pay", "arguments": {"amount": %s}}\n</tool_call>'
    model = meaning(vocabulary, call % '"$1,250.50"', call % "1250.50")
    reply = write(compiler, vocabulary, ToolCalls((tool,), "qwen_3", required=True), model)
    assert reply.text == call % "1250.50"
    assert reply.interventions == (Intervention("/amount", "rewritten", "$1,250.50", 0),)


@pytest.mark.parametrize(
    "text",
    [
        r"$S = \hbar \sigma$",
        r"\frac{a}{b} \times \theta",
        r"\underline{x} \(y\) \beta",
        r"C:\users\new\table.txt",
    ],
)
@pytest.mark.parametrize("schema", [TEXT, QUOTE])
def test_a_copied_backslash_stays_one(reply_to, schema, text):
    tries = [f'"{text.replace(chr(92), 2 * chr(92), count)}"' for count in range(5)]
    reply = reply_to(schema, *tries, source=f"Copy {text} now")
    assert reply.value == text
    assert set(reply.interventions) <= {Intervention("/a", "rewritten", text)}


@pytest.mark.parametrize(
    "source", [r"Part lines with \n.", r'{"text": "one\ntwo"}', "one\ntwo", r"\ntwofold"]
)
def test_a_line_break_stays_one(reply_to, source):
    reply = reply_to(TEXT, r'"one\ntwo"', source=source)
    assert (reply.value, reply.interventions) == ("one\ntwo", ())
