import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from formwork.grammar.constraints import JsonSchema
from formwork.grammar.guides.layout import Layout, Place
from tests.grammar.walks import decode, encode, generate, record, writing

SCHEMA = JsonSchema(
    json.dumps(
        record(
            customer_name={"type": "string"},
            order_number={"type": "integer"},
            address=record(city={"type": "string"}, floor={"type": "number"}),
            tags={"type": "array", "items": {"type": "string"}},
            lines={"type": "array", "items": record(product={"type": "string"}, gift={"type": "boolean"})},
            shipping_method={"enum": ["standard", "express"]},
        )
    ),
    strict=True,
)
DOCUMENT = {
    "customer_name": 'Hana "H{" Jansen',
    "order_number": 723,
    "address": {"city": "Quito", "floor": 2.5},
    "tags": ["new", "red"],
    "lines": [{"product": "bottle", "gift": True}, {"product": "cup", "gift": False}],
    "shipping_method": "express",
}


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(DOCUMENT),
        json.dumps(DOCUMENT, separators=(",", ":")),
        json.dumps(DOCUMENT, indent=2),
        json.dumps(DOCUMENT, indent=4),
        json.dumps(DOCUMENT, indent="\t"),
        json.dumps(DOCUMENT, indent=2).replace('[\n    "new",\n    "red"\n  ]', '["new", "red"]'),
        json.dumps(DOCUMENT).replace('{"', '{ "').replace("}", " }").replace('"H{ "', '"H{"'),
    ],
    ids=["one line", "compact", "two", "four", "tab", "inline array", "padded"],
)
def test_forced_runs_continue_the_models_layout_in_its_own_tokens(compiler, vocabulary, text):
    reply = generate(compiler.compile_now(SCHEMA).guide(), vocabulary, writing(vocabulary, text), 200)
    assert decode(vocabulary, reply.tokens) == text
    assert reply.tokens[:-1] == encode(vocabulary, text)
    assert len(reply.tokens) / reply.sampled > 1.5


@pytest.mark.parametrize(
    ("written", "settled"),
    [
        ("{", ""),
        ('{\n  "', 'customer_name":'),
        ('{\n  "customer_name": "A"', ',\n  "order_number": '),
        ('{"customer_name": "A"', ","),
        ('{"customer_name": "A", "order_number": 1', ""),
        ('{"customer_name": "A", "order_number": 1,', ' "address": {"city": "'),
        ('{"customer_name": "A", "order_number": 1,\n', ""),
    ],
)
def test_only_what_has_been_seen_is_continued(compiler, vocabulary, written, settled):
    guide = compiler.compile_now(SCHEMA).guide()
    assert all(map(guide.accept, encode(vocabulary, written)))
    run = guide.forced_run()
    assert decode(vocabulary, run.tokens) + run.healing_text.decode() == settled
    guide.release()


@given(st.lists(st.integers(0, 300)))
def test_a_place_depends_on_the_text_alone(ends):
    text = json.dumps(DOCUMENT, indent=2).encode()
    layout = Layout()
    for end in ends:
        assert layout.follow(text[:end]) == Place().after(text[:end])
