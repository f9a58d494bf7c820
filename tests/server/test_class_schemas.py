"""What a class's schema admits, the class accepts."""

import json
from decimal import Decimal
from random import Random

import pytest
from pydantic import Field, create_model

from formwork.grammar.constraints import JsonSchema
from formwork.server.class_schemas import schema_of
from tests.grammar.conftest import compiler  # noqa: F401
from tests.grammar.walks import decode, generate, wandering


@pytest.mark.parametrize(
    "limits",
    [
        {},
        {"max_digits": 6, "decimal_places": 2},
        {"max_digits": 6},
        {"ge": 0},
        {"ge": 0, "max_digits": 6, "decimal_places": 2},
    ],
    ids=str,
)
def test_a_decimal_gets_only_text_that_pydantic_parses(compiler, vocabulary, limits):  # noqa: F811
    bill = create_model("Bill", total=(Decimal, Field(**limits)))
    grammar = compiler.compile_now(JsonSchema(json.dumps(schema_of(bill)), strict=True))
    assert not grammar.check('{"total": "$1,250.50"}').accepted
    assert any(grammar.check(f'{{"total": {total}}}').accepted for total in ("1250.5", '"1250.50"'))
    for seed in range(8):
        reply = generate(grammar.guide(40), vocabulary, wandering(vocabulary, Random(seed)), 40)
        bill.model_validate_json(decode(vocabulary, reply.tokens))
