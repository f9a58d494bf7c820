"""Requests and checks that the engine's tests share."""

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
    engine.scheduler.pool.check_integrity([])
    assert not engine.scheduler.running
    assert not engine.scheduler.waiting
    assert engine.compiler.stats.matchers_checked_out == 0
