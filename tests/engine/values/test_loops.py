"""Arrays and objects that repeat themselves."""

import json

import pytest

from formwork.grammar.protocols import Intervention
from tests.engine.values.writing import NUMBER, STATUS, TEXT, array, write
from tests.grammar.walks import meaning, record

LINE = record(name=TEXT, quantity=NUMBER, price=NUMBER)
TICKET, PASS = (
    {"name": "Bus ticket", "quantity": 1, "price": 2.8},
    {"name": "Day pass", "quantity": 1, "price": 9},
)
RECEIPT = "Receipt, till 1\n" + "Bus ticket 2.80\n" * 5 + "Day pass 9.00"
ENDED = (Intervention("/a", "loop_ended"),)


@pytest.mark.parametrize(
    ("schema", "items", "source"),
    [
        (array(LINE), [TICKET] * 5 + [PASS], RECEIPT),
        (array(NUMBER), [0] * 60, "Write sixty zeros."),
        (array(array(NUMBER)), [[0] * 8] * 8, "An empty chessboard"),
        (array(STATUS), ["blocked"] * 40, ""),
    ],
)
def test_repeats_that_fit_the_limit_are_kept(reply_to, schema, items, source):
    reply = reply_to(schema, json.dumps(items), source=source)
    assert (reply.value, reply.interventions) == (items, ())


@pytest.mark.parametrize("close", [False, True])
@pytest.mark.parametrize(
    ("schema", "items", "source", "kept"),
    [
        (array(TEXT), ["red", "green"] * 99, "red or green", ["red", "green"]),
        (array(TEXT), ["tea"] * 99, "tea, tea and tea", ["tea"] * 3),
        (array(TEXT, minItems=4), ["tea"] * 99, "tea", ["tea"] * 4),
        (array(LINE), [PASS] + [TICKET] * 30, RECEIPT, [PASS] + [TICKET] * 5),
    ],
)
def test_a_cycle_that_reaches_the_limit_keeps_what_the_source_has(
    reply_to, schema, items, source, kept, close
):
    tries = json.dumps(items), json.dumps(kept)
    reply = reply_to(schema, *tries, source=source, max_tokens=200, close_on_length=close)
    assert (reply.value, reply.interventions) == (kept, ENDED)


def test_half_of_a_cycle_is_kept_where_the_source_says_nothing(reply_to):
    reply = reply_to(array(NUMBER), json.dumps([7] * 200), max_tokens=200)
    assert (set(reply.value), reply.interventions) == ({7}, ENDED)
    assert 30 <= len(reply.value) <= 35


def test_a_list_that_the_source_has_in_full_is_cut_by_the_limit_alone(reply_to):
    reply = reply_to(array(TEXT), json.dumps(["tea"] * 99), source="tea " * 99, max_tokens=100)
    assert (reply.stopped, reply.interventions) == (False, ())


def test_a_runaway_is_ended_long_before_a_distant_limit(reply_to):
    name = "pneumonoultramicroscopic silicovolcanoconiosis"
    reply = reply_to(array(TEXT), json.dumps([name] * 110), source=name, max_tokens=30_000)
    assert (reply.value, reply.interventions) == ([name], ENDED)


def test_repairs_inside_a_loop_go_with_it(reply_to):
    tries = [json.dumps(["blocked"] * count + ["Blocked"]) for count in range(40)]
    reply = reply_to(array(STATUS), *tries, max_tokens=80)
    pointers = [done.pointer for done in reply.interventions]
    assert pointers == [*(f"/a/{index}" for index in range(len(reply.value))), "/a"]


@pytest.mark.parametrize(
    ("repeats", "limit", "ended"), [(True, 900, False), (True, 150, True), (False, 150, False)]
)
def test_an_object_is_ended_only_where_made_up_keys_repeat_to_the_limit(
    compiler, vocabulary, repeats, limit, ended
):
    document = {"a": 0} | {f"k{n}": "x" if repeats else n for n in range(50)}
    reply = write(compiler, vocabulary, record(a=NUMBER), meaning(vocabulary, json.dumps(document)), limit)
    assert reply.interventions == ((Intervention("", "loop_ended"),) if ended else ())
    assert reply.stopped == (ended or limit == 900)
