import json

import pytest

from formwork.grammar.constraints import JsonSchema


@pytest.fixture
def grammar_of(compiler):
    return lambda schema, **options: compiler.compile_now(JsonSchema(json.dumps(schema), **options))
