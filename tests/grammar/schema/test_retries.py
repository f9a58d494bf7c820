"""Value checks during generation: what is held back, taken back and masked."""

import json

import pytest

from formwork.grammar.errors import ConstraintUnmet, InvalidDocument, TokenRejected
from tests.grammar.walks import decode, encode, generate, legal, record

STRING = {"type": "string"}
SET = {"type": "array", "items": STRING, "uniqueItems": True}


def insisting(vocabulary, *texts):
    """A greedy model that keeps to the first text that it can, and otherwise hurries to an end."""
    scripts = [encode(vocabulary, text) for text in texts]
    hurried = [*vocabulary.stop_tokens, *(encode(vocabulary, byte)[0] for byte in '"}],:x7')]

    def choose(tokens, allowed):
        wishes = [script[len(tokens)] for script in scripts if script[:-1][: len(tokens)] == tokens]
        return next((token for token in wishes + hurried if token in allowed), allowed[-1])

    return choose


def reply_of(grammar, vocabulary, *texts, coalesce=True):
    reply = generate(grammar.guide(), vocabulary, insisting(vocabulary, *texts), 80, coalesce)
    assert reply.stopped
    return json.loads(decode(vocabulary, reply.tokens))


def advanced(grammar, vocabulary, text):
    guide = grammar.plain_guide(None)
    assert all(map(guide.accept, encode(vocabulary, text)))
    return guide


@pytest.mark.parametrize("coalesce", [True, False])
@pytest.mark.parametrize(
    ("schema", "wanted", "second"),
    [
        (SET, '["oat", "oat"]', '["oat", "rye"]'),
        ({"type": "object"}, '{"oat": 1, "oat": 2}', '{"oat": 1, "rye": 2}'),
        (record(t=STRING | {"pattern": "^(?!tmp)[a-z_]+$"}), '{"t": "tmp_orders"}', '{"t": "orders"}'),
        ({"type": "array", "contains": {"const": True}}, "[false]", "[false, true]"),
        ({"type": "integer", "not": {"multipleOf": 2}}, "12", "33"),
        ({"properties": {"a": {}, "b": {}}, "maxProperties": 1}, '{"a": 1, "b": 2}', '{"a": 1}'),
    ],
)
def test_a_model_that_insists_gets_its_second_choice(
    grammar_of, vocabulary, schema, wanted, second, coalesce
):
    assert reply_of(grammar_of(schema), vocabulary, wanted, second, coalesce=coalesce) == json.loads(second)


def test_a_taken_enum_item_is_masked(grammar_of, vocabulary):
    grammar = grammar_of(SET | {"items": {"enum": ["basil", "olive", "onion"]}})
    guide = advanced(grammar, vocabulary, '["olive", "basil", "')
    assert all(b"onion".startswith(vocabulary.pieces[token]) for token in legal(guide, vocabulary))
    guide.release()


def test_retries_run_out_and_name_the_keyword(grammar_of, vocabulary):
    grammar = grammar_of(record(t=STRING | {"pattern": "^(?!.)(?!$)"}))
    with pytest.raises(ConstraintUnmet) as failure:
        reply_of(grammar, vocabulary, '{"t": "a"}')
    assert (failure.value.pointer, failure.value.keyword) == ("/properties/t/pattern", "pattern")


@pytest.mark.parametrize(
    ("text", "settled"),
    [
        ('{"note": "some free', '{"note": "some free'),
        ('{"note": "x", "tags": ["one', '{"note": "x", "tags": ["one'),
        ('{"note": "x", "tags": ["one", "two', '{"note": "x", "tags": ["one'),
        ('{"note": "x", "tags": ["one", "two"]', '{"note": "x", "tags": ["one", "two"]'),
    ],
)
def test_only_the_span_under_check_is_held_back(grammar_of, vocabulary, text, settled):
    guide = advanced(grammar_of(record(note=STRING, tags=SET), strict=True), vocabulary, text)
    assert decode(vocabulary, guide.tokens[: guide.settled]) == settled
    guide.release()


def test_a_discriminator_releases_a_union(grammar_of, vocabulary):
    union = {"anyOf": [record(k={"const": "a"}, note=STRING), record(k={"const": "b"}, tags=SET)]}
    guide = advanced(grammar_of(union, strict=True), vocabulary, '{"k": "a", "note": "free text')
    assert guide.settled == len(guide.tokens)
    guide.release()


def test_a_draft_leaves_no_trace(grammar_of, vocabulary):
    guide = advanced(grammar_of(SET), vocabulary, '["a", "')
    position, before = len(guide.tokens), (legal(guide, vocabulary), guide.settled)
    for draft in ('b", "c"]', 'a"]', 'b", "c"]'):
        assert all(map(guide.accept, encode(vocabulary, draft))) == draft.startswith("b")
        guide.truncate(position)
        assert (legal(guide, vocabulary), guide.settled) == before
    guide.release()


def test_an_illegal_token_is_not_retried(grammar_of, vocabulary):
    guide = grammar_of(SET).guide()
    with pytest.raises(TokenRejected):
        guide.recover(encode(vocabulary, "x")[0])
    guide.release()


def test_the_last_validation_catches_a_mask_that_admits_too_much(grammar_of, vocabulary):
    guide = grammar_of(STRING).plain_guide(None)
    guide.checker = grammar_of(STRING | {"maxLength": 1}).checker
    assert all(map(guide.accept, encode(vocabulary, '"long"')))
    assert not guide.accept(vocabulary.stop_tokens[0])
    with pytest.raises(InvalidDocument, match="maxLength"):
        guide.recover(vocabulary.stop_tokens[0])
    guide.release()
