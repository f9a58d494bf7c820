import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from formwork.server.tuned.short_form import ShortForm


class Line(BaseModel):
    name: str
    count: int | None


class Order(BaseModel):
    shop: str | None
    lines: list[Line]
    gift: Line | None
    earlier: "Order | None"


lines = st.fixed_dictionaries({"name": st.text(), "count": st.none() | st.integers()})
orders = st.deferred(
    lambda: st.fixed_dictionaries(
        {
            "shop": st.none() | st.text(),
            "lines": st.lists(lines, max_size=3),
            "gift": st.none() | lines,
            "earlier": st.none() | orders,
        }
    )
)
FORM = ShortForm(Order.model_json_schema())


@settings(max_examples=40)
@given(orders, st.booleans())
def test_a_record_comes_back_whole_from_its_short_form(record, indent):
    written = FORM.write(record, "")
    jsonschema.validate(json.loads(written), FORM.schema)
    layout = {"indent": 2} if indent else {"separators": (",", ":")}
    whole = FORM.complete(written, indent)
    assert whole == json.dumps(read := json.loads(whole), ensure_ascii=False, **layout)
    assert read == record and list(read) == list(Order.model_fields)


def test_no_token_is_spent_on_a_null_and_numbers_keep_their_digits():
    record = {"shop": None, "lines": [{"name": "tea", "count": None}], "gift": None, "earlier": None}
    assert FORM.write(record, "") == '{"lines":[{"name":"tea"}]}'
    form = ShortForm({"type": "object", "properties": {"sum": {"type": "number"}}})
    assert form.complete('{"sum":0.10000000000000000001}') == '{"sum":0.10000000000000000001}'


@pytest.mark.parametrize(
    "rule",
    [{"maxProperties": 1}, {"dependentRequired": {"a": ["b"]}}, {"additionalProperties": {"$ref": "#"}}],
)
def test_nulls_stay_where_another_rule_could_depend_on_them(rule):
    schema = {"type": "object", "properties": {"a": {"type": ["string", "null"]}}, "required": ["a"]} | rule
    assert ShortForm(schema).schema == schema


def test_references_that_double_at_each_level_are_followed_only_so_far():
    levels = {
        f"n{i}": {"properties": {key: {"$ref": f"#/$defs/n{i + 1}"} for key in "ab"}} for i in range(60)
    }
    form = ShortForm({"$ref": "#/$defs/n0", "$defs": levels | {"n60": {}}})
    assert len(json.dumps(form.schema)) < 200_000
