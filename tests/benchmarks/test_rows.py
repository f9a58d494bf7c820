"""The replay of recorded replies, and what drafts save on it."""

import json

import pytest

from benchmarks.rows import Costs, Recording, replay
from formwork.engine.speculative.cost_model import CostModel
from tests.engine.scripted import encode

FIELDS = {"name": {"type": "string"}, "city": {"type": "string"}, "fax": {"type": ["string", "null"]}}
SCHEMA = json.dumps({"type": "object", "properties": FIELDS, "required": [*FIELDS]})
NAMES = ["Wendeline Oakhurst", "Bartholomew Quigley", "Ida van der Marsh", "Tomoko Yoshikawa"]
CITIES = ["Saint Albans", "Newcastle upon Tyne", "Bad Reichenhall", "Ouagadougou", "Port Moresby"]


def recordings():
    for name in NAMES:
        for city in CITIES:
            source = f"This is {name}, calling from {city} about an order."
            reply = json.dumps({"name": name, "city": city, "fax": None})
            yield Recording(encode(source), SCHEMA, source, encode(reply))


@pytest.mark.parametrize(("clients", "share"), [(1, 0.7), (8, 1.1)])
async def test_drafts_save_one_client_much_and_cost_eight_little(vocabulary, monkeypatch, clients, share):
    replies, costs = list(recordings()), Costs(memory=40, fixed=6, row=5, logits=0.4)
    drafted = await replay(replies, vocabulary, clients, costs)
    monkeypatch.setattr(CostModel, "prices", lambda *_: None)
    plain = await replay(replies, vocabulary, clients, costs)
    assert drafted.tokens == plain.tokens > 20 * len(replies)
    assert plain.rows - plain.prompt_rows < plain.tokens
    assert drafted.milliseconds < share * plain.milliseconds
