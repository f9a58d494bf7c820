import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from formwork.server import jsonpieces, limits
from formwork.server.body import parse_json
from formwork.server.errors import ApiError
from formwork.server.jsontext import NotJson, parse

TEXT = st.text('a\\",:[]{} é', max_size=5)
VALUES = st.recursive(
    st.none() | st.integers(0, 99) | TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=4),
    max_leaves=12,
)


def outcome(read, text):
    try:
        return json.dumps(read(text))
    except NotJson:
        return None


@pytest.mark.parametrize("piece_bytes", [2, 12])
def test_pieces_give_what_one_parse_gives_for_whole_and_damaged_text(monkeypatch, piece_bytes):
    monkeypatch.setattr(jsonpieces, "_MANY_VALUES", 0)
    monkeypatch.setattr(jsonpieces, "_PIECE_BYTES", piece_bytes)

    @settings(max_examples=150)
    @given(VALUES, st.sampled_from([None, 1]), st.sampled_from(["", *',:[]{}"\\\f', " " * 20]))
    def check(value, indent, damage):
        text = json.dumps(value, indent=indent, ensure_ascii=False)
        assert outcome(jsonpieces.parse_in_pieces, text) == json.dumps(value)
        for at in range(0, len(text), 3):
            damaged = text[:at] + damage + text[at + (not damage) :]
            assert outcome(jsonpieces.parse_in_pieces, damaged) == outcome(parse, damaged)

    check()


def test_no_one_parse_gets_a_whole_body_of_many_containers(monkeypatch):
    sizes = []
    monkeypatch.setattr(jsonpieces, "parse", lambda text: sizes.append(len(text)) or parse(text))
    value = {"a": [{"b": [[]] * 200_000}], "c": 1}
    assert parse_json(json.dumps(value).encode()) == value
    assert max(sizes) < 100_000


def test_only_strings_may_take_a_body_past_the_usual_limit(monkeypatch):
    monkeypatch.setattr(limits, "STRUCTURE_BYTES", 200_000)
    assert parse_json(json.dumps(["," * 300_000]).encode())
    with pytest.raises(ApiError, match="without its strings"):
        parse_json(json.dumps([0] * 100_000).encode())
