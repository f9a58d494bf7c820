"""Random legal tokens through generated schemas. What comes out must satisfy an independent validator."""

import json
from random import Random

import jsonschema
import jsonschema_rs
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from formwork.grammar.backends.bytes import byte_vocabulary
from formwork.grammar.compiler import Compiler
from formwork.grammar.constraints import JsonSchema
from formwork.grammar.errors import ConstraintRefused, ConstraintUnmet
from formwork.grammar.schema.reading.formats import FORMATS
from tests.grammar.walks import decode, generate

KEYS = st.sampled_from(["a", "b", 'q"', "é"])
COUNTS = st.integers(0, 3)
VALUES = st.sampled_from([None, True, 0, 1, 2.5, "", "a", "ab", [1], {"a": 1}])
PATTERNS = st.sampled_from(["^a", "b$", r"^\d{2}$", "^[a-c]+$", "^(?!a)..$"])


def some(fixed, /, **optional):
    return st.fixed_dictionaries({key: st.just(value) for key, value in fixed.items()}, optional=optional)


LEAVES = st.one_of(
    some(
        {"type": "integer"},
        minimum=st.integers(-5, 5),
        maximum=st.integers(0, 99),
        multipleOf=st.integers(1, 4),
    ),
    some({"type": "number"}, exclusiveMinimum=st.sampled_from([-1.5, 0]), maximum=st.sampled_from([0.5, 7])),
    some({"type": "string"}, minLength=COUNTS, maxLength=COUNTS, pattern=PATTERNS),
    st.sampled_from([{"type": "boolean"}, {"type": ["null", "string"]}, {}]),
    st.builds(lambda values: {"enum": values}, st.lists(VALUES, min_size=1, max_size=4, unique_by=repr)),
)


def compounds(schemas):
    several = st.lists(schemas, min_size=1, max_size=3)
    arrays = some(
        {"type": "array"},
        items=schemas,
        prefixItems=several,
        minItems=COUNTS,
        maxItems=COUNTS,
        uniqueItems=st.booleans(),
        contains=LEAVES,
    )
    objects = some(
        {"type": "object"},
        properties=st.dictionaries(KEYS, schemas, max_size=3),
        required=st.lists(KEYS, max_size=2, unique=True),
        additionalProperties=st.just(False) | LEAVES,
        patternProperties=st.dictionaries(PATTERNS, LEAVES, max_size=2),
        dependentRequired=st.dictionaries(KEYS, st.lists(KEYS, max_size=1), max_size=1),
        maxProperties=st.integers(1, 3),
    )
    combinators = st.one_of(
        st.builds(
            lambda name, branches: {name: branches}, st.sampled_from(["anyOf", "oneOf", "allOf"]), several
        ),
        st.fixed_dictionaries({"not": schemas}),
        st.fixed_dictionaries({"if": schemas, "then": schemas}, optional={"else": schemas}),
        st.fixed_dictionaries({"allOf": several, "unevaluatedProperties": st.just(False)}),
    )
    return st.one_of(arrays, objects, combinators, st.builds(dict.__or__, objects, combinators))


@pytest.fixture(scope="module")
def byte_compiler():
    compiler = Compiler(byte_vocabulary())
    yield compiler
    compiler.close()


def walk(grammar, seed):
    """The finished document, or None if the walk ran out of tokens or of retries."""
    vocabulary, random = byte_vocabulary(), Random(seed)

    def choose(tokens, allowed):
        closing = [
            token for token in allowed if vocabulary.pieces[token] in (b'"', b"]", b"}", b",", b"<|end|>")
        ]
        return random.choice(closing if closing and random.random() < 0.3 else allowed)

    try:
        reply = generate(grammar.guide(), vocabulary, choose, 400, coalesce=seed % 2)
    except ConstraintUnmet:
        return None
    return decode(vocabulary, reply.tokens) if reply.stopped else None


def without_repeats(pairs):
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def test_every_finished_walk_is_valid(byte_compiler):
    finished = []

    @settings(max_examples=150, phases=[Phase.generate])
    @given(
        st.recursive(LEAVES, compounds, max_leaves=6),
        st.sampled_from(["auto", "compact", "indent"]),
        st.booleans(),
        st.sampled_from(["auto", "declared", "any"]),
    )
    def check(schema, whitespace, strict, key_order):
        try:
            grammar = byte_compiler.compile_now(JsonSchema(json.dumps(schema), strict, whitespace, key_order))
        except ConstraintRefused:
            return
        for seed in range(4):
            text = walk(grammar, seed)
            finished.append(text is not None)
            if text is not None:
                jsonschema.Draft202012Validator(schema).validate(
                    json.loads(text, object_pairs_hook=without_repeats)
                )

    check()
    assert sum(finished) > 0.75 * len(finished) > 250


# Random bytes hardly ever spell an international host name.
@pytest.mark.parametrize("name", [name for name in FORMATS if not name.startswith("idn-")])
def test_walks_through_a_format_are_valid(byte_compiler, name):
    schema = {"type": "string", "format": name}
    grammar = byte_compiler.compile_now(JsonSchema(json.dumps(schema)))
    texts = list(filter(None, (walk(grammar, seed) for seed in range(12))))
    assert texts
    assert all(jsonschema_rs.is_valid(schema, json.loads(text), validate_formats=True) for text in texts)
