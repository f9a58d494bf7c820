import json

import pytest

from tests.engine.values.writing import write
from tests.grammar.conftest import compiler  # noqa: F401
from tests.grammar.walks import meaning, record


@pytest.fixture(params=[True, False], ids=["forced runs", "masks alone"])
def reply_to(request, compiler, vocabulary):  # noqa: F811
    def reply_to(schema, *values, **fields):
        """Returns the reply of a model that tries each of the given texts as the value of the key `a`."""
        model = meaning(vocabulary, *(f'{{"a": {value}, "z": 0}}' for value in values))
        whole = record(a=schema, z={"const": 0}) | {"additionalProperties": False}
        reply = write(compiler, vocabulary, whole, model, coalesce=request.param, **fields)
        reply.value = json.loads(reply.text)["a"] if reply.stopped else None
        return reply

    return reply_to
