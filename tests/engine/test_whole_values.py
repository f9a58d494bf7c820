import json
from collections import Counter
from dataclasses import replace

import pytest

from tests.engine.requests import ask, assert_nothing_held, record
from tests.engine.scripted import believes, generate, scripted_engine

INTENTS = {"card lost": 0.2, "card stolen": 0.2, "card late": 0.2, "refund": 0.3, "other": 0.1}
INTENT = record(intent={"enum": list(INTENTS)}, n={"type": "integer"})
PLACE = replace(record(city={"type": ["string", "null"]}, poi={"type": ["string", "null"]}), quote=True)
SOURCE = "A table in Oslo near the harbour, with indian food"
FEATURES = [{}, {"evidence": True}, {"logprobs": 2}, {"coalesce": False}, {"speculate": False}]


async def replies(beliefs, *requests):
    async with scripted_engine(believes(beliefs)) as engine:
        results = [await generate(engine, request) for request in requests]
        assert_nothing_held(engine)
    return results


def intents(chances):
    return {json.dumps({"intent": name, "n": 1}): chance for name, chance in chances.items()}


@pytest.mark.parametrize(
    ("chances", "best"), [(INTENTS, "refund"), (INTENTS | {"card late": 0.35, "other": 0.32}, "card late")]
)
async def test_greedy_decoding_gives_the_likeliest_whole_enum_value(chances, best):
    results = await replies(intents(chances), *(ask(constraint=INTENT, **fields) for fields in FEATURES))
    assert [json.loads(result.text)["intent"] for result in results] == [best] * len(FEATURES)
    assert all(token.logprobs for token in results[2].tokens)


async def test_sampling_draws_enum_values_as_the_model_believes_them():
    (results,) = await replies(intents(INTENTS), ask(constraint=INTENT, temperature=1, seed=0, choices=40))
    drawn = Counter(json.loads(result.text)["intent"].split()[0] for result in results)
    assert drawn["card"] > drawn["refund"] > 0


def places(*beliefs):
    return {json.dumps({"city": city, "poi": poi}): chance for city, poi, chance in beliefs}


@pytest.mark.parametrize(
    ("beliefs", "expected", "nulled"),
    [
        (places(("Oslo", "harbour", 1)), ("Oslo", "harbour"), []),
        (places(("Oslo", "downtown", 0.95), ("Oslo", "table", 0.05)), ("Oslo", None), ["/poi"]),
        (places(("Oslo", "downtown", 0.5), ("Oslo", "harbour", 0.5)), ("Oslo", "harbour"), []),
        (places(("Oslo", "downtown", 0.5), ("Oslo", "Oslo", 0.5)), ("Oslo", None), ["/poi"]),
        (places(("Oslo", "Oslo", 1)), ("Oslo", "Oslo"), []),
        (places(("Oslo", "Table", 0.99), ("Oslo", "table", 0.01)), ("Oslo", "table"), []),
    ],
    ids=["meant", "invented", "half meant", "half meant again", "meant again", "another case"],
)
async def test_a_quote_that_the_model_did_not_mean_becomes_null(beliefs, expected, nulled):
    requests = (ask(SOURCE, constraint=PLACE, source=SOURCE, **fields) for fields in FEATURES)
    for result in await replies(beliefs, *requests):
        assert (tuple(json.loads(result.text).values()), result.reason) == (expected, "stop")
        assert [each.pointer for each in result.finish.interventions if each.kind == "nulled"] == nulled
