import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from formwork.server.evidence.leaves import leaves
from tests.engine.scripted import believes
from tests.server.scripting import WEATHER, events_of, json_format

TEXT = "Café Zoë\r\n  in Oslo took 1,250.50 on table 12, and Oslo liked it."
MESSAGES = [{"role": "system", "content": "Extract."}, {"role": "user", "content": TEXT}]


def form(**properties):
    return json_format({"type": "object", "properties": properties, "required": list(properties)})


def evidence_for(server, beliefs, response_format, **body):
    server.runner.script = believes({json.dumps(value, ensure_ascii=False): p for value, p in beliefs})
    choice = server.choice(messages=MESSAGES, response_format=response_format, evidence=True, **body)
    return {item["pointer"]: item for item in choice["evidence"]}


def test_each_leaf_has_its_place_in_the_source_or_none(server):
    value = {"name": "Zoë in Oslo", "total": 1250.5, "a/b": ["Oslo", "Oslo", "Bergen", None, 2]}
    schema = form(name={"type": "string"}, total={"type": "number"}, **{"a/b": {"type": "array"}})
    items = evidence_for(server, [(value, 1)], schema)
    spans = {pointer: item["span"] for pointer, item in items.items()}
    assert all(span["text"] == TEXT[span["start"] : span["end"]] for span in spans.values() if span)
    assert {pointer: span and span["text"] for pointer, span in spans.items()} == {
        "/name": "Zoë\r\n  in Oslo",
        "/total": "1,250.50",
        "/a~1b/0": "Oslo",
        "/a~1b/1": "Oslo",
        "/a~1b/2": None,
        "/a~1b/3": None,
        "/a~1b/4": None,
    }
    assert spans["/a~1b/0"]["start"] != spans["/a~1b/1"]["start"]
    assert spans["/name"]["message"] == 1


def test_likelihood_is_the_probability_of_the_whole_value(server):
    beliefs = [
        ({"city": "Oslo", "n": 12}, 0.42),
        ({"city": "Oslo", "n": 13}, 0.28),
        ({"city": None, "n": 1}, 0.3),
    ]
    items = evidence_for(server, beliefs, form(city={"type": ["string", "null"]}, n={"type": "integer"}))
    assert [item["likelihood"] for item in items.values()] == pytest.approx([0.7, 0.6], abs=1e-3)


def test_likelihood_counts_what_the_mask_removed(server):
    beliefs = [({"code": "xyz"}, 0.9), ({"code": "abc"}, 0.1)]
    items = evidence_for(server, beliefs, form(code={"type": "string", "pattern": "^[a-c]+$"}))
    assert items["/code"]["likelihood"] == pytest.approx(0.1, abs=1e-3)


def only_item(server, replies, schema, text=TEXT, **body):
    server.runner.script = believes({f'{{"value": {reply}}}': chance for reply, chance in replies.items()})
    messages = [{"role": "user", "content": text}]
    choice = server.choice(messages=messages, response_format=form(value=schema), evidence=True, **body)
    (item,) = choice["evidence"]
    return item | {"value": json.loads(choice["message"]["content"])["value"]}


@pytest.mark.parametrize(
    ("replies", "kind"),
    [
        ({"1200.0": 0.3, "1200": 0.25, "1200.00": 0.25, "1300": 0.2}, "number"),
        ({"48.6": 0.45, "48.60": 0.35, "48.7": 0.2}, "number"),
        ({'"Oslo"': 0.35, '"OSLO"': 0.25, '"oslo"': 0.2, '"Bergen"': 0.2}, "string"),
    ],
)
def test_the_spellings_of_a_value_count_together(server, replies, kind):
    assert only_item(server, replies, {"type": kind})["likelihood"] == pytest.approx(0.8, abs=0.01)


def test_a_choice_with_a_word_of_its_key_after_it_is_the_same_choice(server):
    beliefs = [
        ({"travel_class": "business" + rest}, p) for rest, p in [("", 0.4), (" class", 0.35), (" trip", 0.25)]
    ]
    items = evidence_for(server, beliefs, form(travel_class={"enum": ["economy", "business"]}))
    assert items["/travel_class"]["confidence"] == pytest.approx(0.75, abs=0.01)


def test_a_mismatch_that_only_adds_a_word_of_its_key_is_as_likely_as_it_was(server):
    said = [("Business Class", 0.8), ("economy", 0.05), ("business", 0.15)]
    schema = form(travel_class={"enum": ["economy", "business"]})
    item = evidence_for(server, [({"travel_class": text}, p) for text, p in said], schema)["/travel_class"]
    assert item["intervention"] == "mismatch" and 0.5 < item["confidence"] <= 0.95


def test_a_longer_number_or_text_is_another_value(server):
    for replies in ({"12": 0.6, "120": 0.4}, {'"Oslo"': 0.6, '"Oslo City"': 0.4}, {"12.5": 0.6, "12": 0.4}):
        assert only_item(server, replies, {})["likelihood"] == pytest.approx(0.6, abs=0.01)


def test_the_source_and_the_label_rank_values_that_the_model_believes_alike(server):
    texts = ["Value: Oslo", "We went to Oslo", "We went to Bergen"]
    items = [only_item(server, {'"Oslo"': 0.7, '"Rome"': 0.3}, {"type": "string"}, text) for text in texts]
    assert len({item["likelihood"] for item in items}) == 1
    labelled, present, absent = (item["confidence"] for item in items)
    assert labelled > present > 3 * absent


def test_a_passage_that_another_field_has_lowers_confidence(server):
    schema = form(a={"type": "string"}, b={"type": "string"})
    alone, shared = (evidence_for(server, [({"a": "Zoë", "b": b}, 1)], schema) for b in ("table", "Zoë"))
    assert shared["/a"]["confidence"] < alone["/a"]["confidence"]


def test_a_value_that_the_schema_fixes_is_certain(server):
    item = only_item(server, {'"a receipt"': 1}, {"const": "an invoice of ours"})
    assert (item["confidence"], item["intervention"]) == (1, None)


def test_a_rewritten_value_is_marked_and_no_surer_than_the_model_was(server):
    replies = {'"3 March 2026"': 0.4, '"4 March 2026"': 0.3, '"5 March 2026"': 0.3}
    item = only_item(server, replies, {"type": "string", "format": "date"}, "Value: 3 March 2026.")
    assert (item["value"], item["intervention"]) == ("2026-03-03", "rewritten")
    assert item["span"]["text"] == "3 March 2026" and "“3 March 2026”" in item["reason"]
    assert item["confidence"] <= item["likelihood"] == pytest.approx(0.4, abs=0.01)


def test_a_rewritten_number_keeps_the_likelihood_of_all_its_spellings(server):
    replies = {'"$1,200.00"': 0.45, '"$1,200"': 0.25, '"$1,300"': 0.3}
    item = only_item(server, replies, {"type": "number"}, "Value: $1,200.00")
    assert (item["value"], item["intervention"], item["span"]["text"]) == (1200, "rewritten", "1,200.00")
    assert item["likelihood"] == pytest.approx(0.7, abs=0.01)


def test_a_rewritten_choice_has_its_likelihood_as_its_confidence(server):
    replies = {'"In Progress"': 0.9, '"done"': 0.1}
    item = only_item(server, replies, {"enum": ["done", "in_progress"]}, "We are working on it.")
    assert (item["value"], item["intervention"]) == ("in_progress", "rewritten")
    assert item["confidence"] == pytest.approx(0.9, abs=0.01)


def test_a_choice_that_the_model_was_pushed_into_is_no_surer_than_it_was(server):
    replies = {'"yet to be settled"': 0.9, '"settled"': 0.09, '"open"': 0.01}
    item = only_item(server, replies, {"enum": ["settled", "open"]}, "It is yet to be settled.")
    assert (item["value"], item["intervention"]) == ("settled", "mismatch")
    assert item["confidence"] == pytest.approx(0.09, abs=0.01) and "yet to be settled" in item["reason"]


def test_a_null_of_the_servers_has_the_models_probability_of_null(server):
    replies = {'"Paris"': 0.9, '"Oslo"': 0.06, "null": 0.04}
    item = only_item(server, replies, {"type": ["string", "null"], "x-quote": True})
    assert (item["value"], item["intervention"]) == (None, "nulled")
    assert item["confidence"] == pytest.approx(0.04, abs=0.005)


@pytest.mark.parametrize("written", ["Acme", "acme", "Acme Müller", "ACME müller", "Acme McDonald"])
def test_a_quote_in_another_case_is_kept_and_as_likely_as_it_was(server, written):
    replies = {f'"{written}"': 0.6, f'"{written.upper()}"': 0.001, '"Paris"': 0.399}
    source = "Sold by ACME MÜLLER to ACME MCDONALD"
    item = only_item(server, replies, {"type": ["string", "null"], "x-quote": True}, source)
    assert item["value"] == written.upper()


@pytest.mark.parametrize(
    "replies",
    [{'"Mexican"': 0.98, '"ME"': 0.02}, {'"Paris"': 0.95, '"Me"': 0.04, '"ME"': 0.01}],
    ids=["another word that starts alike", "an unlikely second choice"],
)
def test_another_case_does_not_save_a_quote_that_the_model_did_not_mean(server, replies):
    item = only_item(server, replies, {"type": ["string", "null"], "x-quote": True}, "A table in ME")
    assert (item["value"], item["intervention"]) == (None, "nulled")


def test_the_values_of_a_runaway_array_are_marked(server):
    server.say(json.dumps({"id": 1, "words": ["again"] * 400}))
    schema = form(id={"type": "integer"}, words={"type": "array", "items": {"type": "string"}})
    first, *rest = server.choice(response_format=schema, evidence=True, max_tokens=200)["evidence"]
    assert first["intervention"] is None and {item["intervention"] for item in rest} == {"loop_ended"}


def test_a_value_that_the_server_cut_short_has_no_confidence(server):
    item = only_item(server, {f'"{"very " * 50}"': 1}, {"type": "string"}, on_length="close", max_tokens=14)
    assert (item["intervention"], item["confidence"]) == ("closed", 0)


def test_options_that_would_have_one_name_are_kept_apart(server):
    item = only_item(server, {"1": 0.7, '"1"': 0.3}, {"enum": [1, "1"]})
    assert item["probabilities"] == pytest.approx({"1": 0.7, '"1"': 0.3}, abs=1e-3)
    assert item["confidence"] == pytest.approx(0.7, abs=1e-3)


def test_an_enum_and_a_boolean_have_a_distribution(server):
    moods = {"very good": 0.4, "very bad": 0.1, "fine": 0.3, None: 0.2}
    beliefs = [
        ({"mood": mood, "ok": ok}, p * q)
        for mood, p in moods.items()
        for ok, q in [(True, 0.75), (False, 0.25)]
    ]
    items = evidence_for(server, beliefs, form(mood={"enum": list(moods)}, ok={"type": "boolean"}))
    assert items["/mood"]["probabilities"] == pytest.approx(
        {m or "null": p for m, p in moods.items()}, abs=1e-3
    )
    assert items["/ok"]["probabilities"] == pytest.approx({"true": 0.75, "false": 0.25}, abs=1e-3)


def test_evidence_is_the_same_streamed_and_changes_no_reply(server):
    server.runner.script = believes({'{"city": "Oslo"}': 0.6, '{"city": "Bergen"}': 0.4})
    body = {"messages": MESSAGES, "response_format": form(city={"type": "string"}), "temperature": 1}
    for seed in range(4):
        plain, whole = server.choice(**body, seed=seed), server.choice(**body, seed=seed, evidence=True)
        last = events_of(server.chat(**body, seed=seed, evidence=True, stream=True))[-1]["choices"][0]
        assert last["evidence"] == whole.pop("evidence")
        assert whole == plain


def test_a_reply_that_is_cut_off_has_evidence_for_its_finished_values(server):
    value = {"a": "Oslo", "b": "one two three four five six seven"}
    items = evidence_for(
        server, [(value, 1)], form(a={"type": "string"}, b={"type": "string"}), max_tokens=14
    )
    assert list(items) == ["/a"]


def test_a_calls_arguments_have_evidence(server):
    server.say('{"tool": "weather", "arguments": {"city": "Oslo"}}')
    tools = [{"type": "function", "function": WEATHER}]
    choice = server.choice(messages=MESSAGES, tools=tools, tool_choice="required", evidence=True)
    (item,) = choice["evidence"]
    city = json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"])["city"]
    assert (item["call"], item["pointer"]) == (0, "/city")
    assert TEXT[item["span"]["start"] : item["span"]["end"]] == city == "Oslo"


SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
)


@given(st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8))
def test_every_leaf_is_found_under_its_pointer(document):
    def walk(value, pointer):
        if not isinstance(value, dict | list):
            return [(pointer, value)]
        members = value.items() if isinstance(value, dict) else enumerate(value)
        steps = ((str(key).replace("~", "~0").replace("/", "~1"), member) for key, member in members)
        return [leaf for step, member in steps for leaf in walk(member, f"{pointer}/{step}")]

    text = json.dumps(document, indent=1, ensure_ascii=False).encode()
    found = [(leaf.pointer, json.loads(text[leaf.start : leaf.end])) for leaf in leaves(text, complete=True)]
    assert found == walk(document, "")
