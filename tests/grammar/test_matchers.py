"""A matcher's answers depend on its tokens alone, whatever it was asked and taken back before."""

import json
from random import Random

import pytest

from formwork.grammar.constraints import Ebnf, JsonSchema, Lark, Regex, Tool, ToolCalls
from tests.grammar.walks import encode, legal, record

OPTIONAL = {
    "type": "object",
    "properties": {"a": {"type": "array"}, "b": {"type": "boolean"}, "c": {"type": "integer"}},
    "additionalProperties": False,
}
OPTIONAL_TEXTS = ['{"a": \n[1, true]}', '{"b": \ntrue, "a": \n[]}', '{"c": \n12, "b": \nfalse}']
CLOSED = record(a={"type": "array", "items": {"type": "integer"}}, b={"type": "string"})
CASES = {
    "llguidance": (JsonSchema(json.dumps(OPTIONAL)), OPTIONAL_TEXTS),
    "xgrammar": (JsonSchema(json.dumps(CLOSED), True), ['{"a": [1, 2], "b": "x"}', '{"a": [], "b": "1, 2"}']),
    "lark": (
        Lark('start: "a" GAP "x" | "b" GAP "y"\nGAP: / +/'),
        ["a   x", "b   y"],
    ),
    "ebnf": (Ebnf('root ::= "a" " "+ "x" | "b" " "+ "y"'), ["a   x", "b   y"]),
    "regex": (Regex("a +x|b +y"), ["a   x", "b   y"]),
    "tools": (
        ToolCalls((Tool("f", json.dumps(OPTIONAL)),), "qwen_3", required=True),
        [f'<tool_call>\n{{"name": "f", "arguments": {text}}}' for text in OPTIONAL_TEXTS],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_after_any_rollbacks_and_resets_a_mask_is_a_fresh_matchers(compiler, vocabulary, name):
    constraint, texts = CASES[name]
    grammar, random = compiler.compile_now(constraint), Random(0)
    paths = [grammar.backends.retokenizer.split(text.encode()) for text in texts]
    paths += [[grammar.backends.tokens.of_byte[byte] for byte in text.encode()] for text in texts]
    used, tokens = grammar.pool.make(), []
    for _ in range(150):
        path = random.choice(paths)
        # The same distance along another path is where a stale mask looks current.
        wanted = list(path[: len(tokens) if random.random() < 0.5 else random.randrange(len(path) + 1)])
        shared = next(n for n in range(len(tokens), -1, -1) if tokens[:n] == wanted[:n])
        if random.random() < 0.3:
            used.reset()
            shared = 0
        else:
            used.rollback(len(tokens) - shared)
        tokens, fresh = wanted, grammar.pool.make()
        assert all(map(used.accept, tokens[shared:])) and all(map(fresh.accept, tokens))
        if random.random() < 0.3:
            assert used.forced_bytes() == fresh.forced_bytes()
        ours, theirs = vocabulary.empty_mask(), vocabulary.empty_mask()
        used.fill_mask(ours)
        fresh.fill_mask(theirs)
        assert (ours == theirs).all(), vocabulary.text_of(tokens)


def test_one_reply_leaves_no_mask_for_the_next(grammar_of, vocabulary):
    grammar = grammar_of(OPTIONAL | {"title": "shared by two replies"})
    for key, expected, foreign in (("a", "[", "true"), ("b", "true", "[")):
        guide = grammar.guide()
        assert all(map(guide.accept, encode(vocabulary, f'{{"{key}": \n')))
        allowed = legal(guide, vocabulary)
        guide.release()
        assert encode(vocabulary, expected)[0] in allowed and encode(vocabulary, foreign)[0] not in allowed
