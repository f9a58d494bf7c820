"""The replay of recorded replies, and what drafts save on it."""

import json

from benchmarks.rows import Costs, Recording, replay
from tests.engine.scripted import encode

FIELDS = {"name": {"type": "string"}, "city": {"type": "string"}, "fax": {"type": ["string", "null"]}}
SCHEMA = json.dumps({"type": "object", "properties": FIELDS, "required": [*FIELDS]})
NAMES = ["Wendeline Oakhurst", "Bartholomew Quigley", "Ida van der Marsh", "Tomoko Yoshikawa"]
CITIES = ["Saint Albans", "Newcastle upon Tyne", "Bad Reichenhall"]


def recordings():
    for name in NAMES:
        for city in CITIES:
            source = f"This is {name}, calling from {city} about an order."
            reply = json.dumps({"name": name, "city": city, "fax": None})
            yield Recording(encode(source), SCHEMA, source, encode(reply))


async def test_one_client_saves_passes_and_eight_waste_few_rows(vocabulary):
    replies, costs = list(recordings()), Costs(memory=40, fixed=6, row=5, logits=0.4)
    alone, together = [await replay(replies, vocabulary, clients, costs) for clients in (1, 8)]
    assert alone.tokens == together.tokens > 20 * len(replies)
    assert alone.passes < alone.tokens / 4
    assert together.rows - together.prompt_rows < 1.15 * together.tokens
