import json
from dataclasses import replace

import pytest

from formwork.grammar.protocols import Intervention
from tests.engine.requests import ask, assert_nothing_held, record
from tests.engine.scripted import believes, generate, scripted_engine

INTENTS = {"card lost": 0.2, "card stolen": 0.2, "card late": 0.2, "refund": 0.3, "other": 0.1}
INTENT = record(intent={"enum": list(INTENTS)}, n={"type": "integer"})
PLACE = replace(record(city={"type": ["string", "null"]}, poi={"type": ["string", "null"]}), quote=True)
SOURCE = "A table in Oslo near the harbour, with indian food"
INVENTED = ["bar", "city", "dock", "east", "garden", "lake", "market", "park"]
FEATURES = [{}, {"evidence": True}, {"logprobs": 2}, {"coalesce": False}, {"speculate": False}]


async def replies(beliefs, *requests):
    async with scripted_engine(believes(beliefs)) as engine:
        results = [await generate(engine, request) for request in requests]
        assert_nothing_held(engine)
    return results


async def test_a_valid_enum_value_stays_though_another_is_likelier_as_a_whole():
    beliefs = {json.dumps({"intent": name, "n": 1}): chance for name, chance in INTENTS.items()}
    for result in await replies(beliefs, *(ask(constraint=INTENT, **fields) for fields in FEATURES)):
        assert json.loads(result.text)["intent"].startswith("card")


def places(*beliefs):
    return {json.dumps({"city": city, "poi": poi}): chance for city, poi, chance in beliefs}


@pytest.mark.parametrize(
    ("beliefs", "expected", "nulled"),
    [
        (places(("Oslo", "harbour", 1)), ("Oslo", "harbour"), []),
        (places(("Oslo", "downtown", 0.95), ("Oslo", "table", 0.05)), ("Oslo", None), ["/poi"]),
        (places(("Oslo", "downtown", 0.5), ("Oslo", "harbour", 0.5)), ("Oslo", "harbour"), []),
        (places(("Oslo", "downtown", 0.5), ("Oslo", "Oslo", 0.5)), ("Oslo", "Oslo"), []),
        (places(("Oslo", "Oslo", 1)), ("Oslo", "Oslo"), []),
        (
            places(("Oslo", "table", 0.12), *(("Oslo", word, 0.11) for word in INVENTED)),
            ("Oslo", "table"),
            [],
        ),
        (places(("Oslo", "Table", 0.99), ("Oslo", "table", 0.01)), ("Oslo", "table"), []),
        (
            places(("Oslo", "Table", 0.6), ("Oslo", "table", 0.01), ("Oslo", "garden", 0.39)),
            ("Oslo", "table"),
            [],
        ),
        (
            places(
                ("Oslo", "Table", 0.4), ("Oslo", "table", 0.01), *(("Oslo", word, 0.07) for word in INVENTED)
            ),
            ("Oslo", None),
            ["/poi"],
        ),
    ],
    ids=[
        "meant",
        "invented",
        "half meant",
        "half meant again",
        "meant again",
        "first choice",
        "another case",
        "another case, likelier than not",
        "another case, as a guess",
    ],
)
async def test_a_quote_that_the_model_did_not_mean_becomes_null(beliefs, expected, nulled):
    requests = (ask(SOURCE, constraint=PLACE, source=SOURCE, **fields) for fields in FEATURES)
    for result in await replies(beliefs, *requests):
        assert (tuple(json.loads(result.text).values()), result.reason) == (expected, "stop")
        assert [each.pointer for each in result.finish.interventions if each.kind == "nulled"] == nulled


async def test_a_nulled_quote_keeps_the_model_s_tokens_for_evidence():
    beliefs = places(("Oslo", "downtown", 0.95), ("Oslo", "table", 0.05))
    (result,) = await replies(beliefs, ask(SOURCE, constraint=PLACE, source=SOURCE, evidence=True))
    (null,) = [token for token in result.tokens if token.replaced]
    assert (null.piece, null.belief) == (b" null", None)
    assert b"".join(token.piece for token in null.replaced) == b' "table"}'
    assert all(token.belief for token in null.replaced)


@pytest.mark.parametrize(("null", "date", "expected"), [(0.1, 0.01, None), (0.01, 0.1, "2026-03-03")])
async def test_after_a_mismatch_null_is_weighed_against_the_legal_strings(null, date, expected):
    chances = {"keine Angabe": 0.89, None: null, "2026-03-03": date}
    beliefs = {json.dumps({"day": value}): chance for value, chance in chances.items()}
    constraint = record(day={"type": ["string", "null"], "format": "date"})
    for result in await replies(beliefs, *(ask(constraint=constraint, **fields) for fields in FEATURES)):
        assert json.loads(result.text) == {"day": expected}
        assert result.finish.interventions == (Intervention("/day", "mismatch", "keine Angabe"),)


@pytest.mark.parametrize(
    ("default", "asked", "repaired"),
    [(True, None, True), (True, False, False), (False, None, False), (False, True, True)],
)
async def test_repairs_can_be_switched_off_and_are_counted(default, asked, repaired):
    request = ask(constraint=record(status={"enum": ["done", "in_progress"]}), repair=asked, evidence=True)
    beliefs = {'{"status": "In Progress"}': 0.9, '{"status": "done"}': 0.1}
    async with scripted_engine(believes(beliefs), repair=default) as engine:
        result = await generate(engine, request)
        assert engine.totals.interventions["rewritten"] == len(result.finish.interventions) == repaired
    assert json.loads(result.text)["status"] == ("in_progress" if repaired else "done")
    first_words = b"".join(first.piece for token in result.tokens for first in token.replaced)
    assert first_words == (b' "In Progress"}' if repaired else b"")
