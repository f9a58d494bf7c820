"""Requests and checks that the engine's tests share."""

import asyncio
import json

from formwork.engine.request import Request, SamplingParams
from formwork.grammar.constraints import JsonSchema
from tests.engine.scripted import encode

SAMPLING_FIELDS = SamplingParams.__dataclass_fields__.keys()


def ask(prompt="Hello", **fields):
    """A greedy request, from fields of `Request` and `SamplingParams` alike."""
    sampling = {"temperature": 0} | {name: fields.pop(name) for name in SAMPLING_FIELDS & fields.keys()}
    return Request(encode(f"{prompt}\nassistant\n"), SamplingParams(**sampling), **fields)


def record(**properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return JsonSchema(json.dumps(schema), strict=True)


PERSON = record(full_name={"type": "string"}, age_in_years={"type": "integer"})
ANN = '{"full_name": "Ann Lee", "age_in_years": 31}'


def assert_nothing_held(engine):
    engine.cache.check_integrity([])
    assert engine.load().running == engine.load().waiting == 0
    assert engine.compiler.stats.matchers_checked_out == 0


def tokens_computed(runner):
    return sum(len(segment.tokens) for segments in runner.passes for segment in segments)


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.001)
