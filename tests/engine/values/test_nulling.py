"""What is streamed around a quote that becomes null."""

import json

from formwork.engine.core.constraint_state import ConstraintState
from formwork.engine.events import Logprobs
from formwork.engine.request import Request
from formwork.engine.values.policy import Pick
from formwork.grammar.constraints import JsonSchema
from tests.grammar.walks import encode, record


def test_a_quote_is_nulled_whole_when_its_closing_token_is_taken_back(compiler, vocabulary):
    constraint = JsonSchema(json.dumps(record(city={"type": ["string", "null"]})), strict=True, quote=True)
    request = Request([0], constraint=constraint, max_tokens=50, source="A table in Oslo")
    state = ConstraintState(request, compiler.compile_now(constraint), vocabulary)
    overruled = Logprobs(0.0, legal=-5.0, blocked_best=(encode(vocabulary, "down")[0], 0.0))
    tokens, sent = [], []

    def write(ids):
        for token in ids:
            tokens.append(state.take(Pick(token, "sampled", overruled)))
            assert not state.review()
            sent.extend(each.piece for each in tokens[len(sent) : state.settle()])

    write(encode(vocabulary, '{"city": "table"'))
    # A dead end, as after a token that closes the string and breaks the line while a key is still due.
    state.recover(None)
    del tokens[len(state.tokens) :]
    write([*encode(vocabulary, ' in"}'), vocabulary.stop_tokens[0]])
    assert json.loads(b"".join(sent[:-1])) == {"city": None}
    assert [(each.kind, each.original) for each in state.interventions] == [("nulled", "table in")]
    state.release()
