import json

import pytest

from formwork.server import limits
from formwork.server.body import parse_json
from formwork.server.errors import ApiError


def test_arrays_and_objects_are_counted_outside_strings_only(monkeypatch):
    monkeypatch.setattr(limits, "CONTAINERS", 60_000)
    value = ["\\", '"[{' * 60_000, '\\"', *[{}] * 59_999]
    assert parse_json(json.dumps(value).encode()) == value
    with pytest.raises(ApiError, match="more than 60000 arrays and objects"):
        parse_json(json.dumps([*value, []]).encode())


def test_only_strings_may_take_a_body_past_the_usual_limit(monkeypatch):
    monkeypatch.setattr(limits, "STRUCTURE_BYTES", 200_000)
    assert parse_json(json.dumps(["," * 300_000]).encode())
    with pytest.raises(ApiError, match="without its strings"):
        parse_json(json.dumps([0] * 100_000).encode())
