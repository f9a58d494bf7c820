"""Drives a reply's constraint as a sequence does, with a script in the model's place."""

import json
from functools import cached_property
from types import SimpleNamespace

from formwork.engine.core.constraint_state import ConstraintState
from formwork.engine.request import Request
from formwork.engine.values.policy import Pick
from formwork.grammar.constraints import JsonSchema
from formwork.grammar.vocabulary.tokens import is_legal, legal_ids

TEXT = {"type": "string"}
DATE = TEXT | {"format": "date"}
NUMBER = {"type": "number"}
STATUS = {"enum": ["done", "in_progress", "blocked"]}


def array(items, **more):
    return {"type": "array", "items": items} | more


class Allowed:
    """A mask, as the list of its tokens that a script looks into."""

    def __init__(self, mask):
        self._mask = mask

    def __contains__(self, token):
        return is_legal(self._mask, token)

    def __len__(self):
        return len(self._tokens)

    def __getitem__(self, index):
        return int(self._tokens[index])

    @cached_property
    def _tokens(self):
        return legal_ids(self._mask)


def write(compiler, vocabulary, schema, choose, max_tokens=900, **fields):
    """Writes a reply under a constraint, with `choose(tokens, allowed)` as the sampler."""
    constraint = JsonSchema(json.dumps(schema)) if isinstance(schema, dict) else schema
    request = Request([0], constraint=constraint, max_tokens=max_tokens, **fields)
    state = ConstraintState(request, compiler.compile_now(constraint), vocabulary)
    streamed, sampled = [], 0
    try:
        while not state.ended:
            if not (step := state.forced_run().tokens):
                mask = state.new_mask()
                step = [choose(state.tokens, Allowed(mask)) if mask.any() else None]
                sampled += 1
            for token in step:
                if token is None or not state.take(Pick(token, "sampled", None)):
                    state.recover(token)
                    break
                if state.review() or state.ended:
                    break
            assert state.tokens[: len(streamed)] == streamed, "settled tokens were taken back"
            streamed = state.tokens[: max(state.settle(), len(streamed))]
        text = vocabulary.text_of(token for token in streamed if token not in vocabulary.stop_tokens)
        return SimpleNamespace(
            text=text.decode(errors="replace"),
            sampled=sampled,
            stopped=state.stopped,
            interventions=state.interventions,
        )
    finally:
        state.release()
