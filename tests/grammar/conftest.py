import json

import pytest

from formwork.grammar.compiler import Compiler
from formwork.grammar.constraints import JsonSchema


@pytest.fixture(scope="session")
def compiler(vocabulary):
    compiler = Compiler(vocabulary)
    yield compiler
    compiler.close()


@pytest.fixture
def grammar_of(compiler):
    return lambda schema, **options: compiler.compile_now(JsonSchema(json.dumps(schema), **options))
