"""The formats whose arguments are not JSON."""

import json

import jsonschema_rs
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from formwork.grammar.constraints import Tool, ToolCalls
from formwork.grammar.errors import ConstraintRefused
from formwork.grammar.tools.formats import FORMATS
from formwork.grammar.tools.parser import Arguments, CallParser
from tests.grammar.tools.replies import parse, preferring
from tests.grammar.walks import decode, generate, record, wandering

NAMES = ["qwen_3_coder", "glm_4_7", "deepseek_v3_2", "gemma_4", "lfm_2"]
SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "code": {"type": "string", "pattern": "^[A-Z]{2}/[0-9]+$", "maxLength": 6},
        "day": {"type": "string", "format": "date"},
        "mail": {"type": "string", "format": "email"},
        "unit": {"enum": ["km", "km/h", 'a "b"', 7, None]},
        "count": {"type": "integer", "minimum": 5, "maximum": 90},
        "flag": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "either": {"type": ["string", "number"], "minimum": 5},
        "ids": {"type": "array", "items": {"type": "integer"}, "uniqueItems": True},
        "tree": {"$ref": "#/$defs/Tree"},
        "env": {"type": "object", "properties": {}},
        "fixed": {"const": {"a": [1, "x"]}},
        "page[size]": {},
    },
    "required": ["text"],
    "$defs": {
        "Tree": record(name={"type": "string"}, kids={"type": "array", "items": {"$ref": "#/$defs/Tree"}})
    },
}
GOOD = [
    {"text": ""},
    {"text": 'He said "hi" \\ 晴 <b>\n\tit\'s {12}, </para\n'},
    {"text": "12", "code": "AB/123", "day": "2024-02-29", "mail": "a@b.no"},
    {"text": "null", "unit": 'a "b"', "count": 12, "flag": False},
    {"unit": "km", "text": "[1]", "note": None, "either": 5.5},
    {"text": "x", "unit": 7, "note": "nullable", "either": "3 apples", "ids": [1, -2]},
    {"text": "x", "tree": {"name": "a}", "kids": [{"name": "", "kids": []}]}, "fixed": {"a": [1, "x"]}},
    {"text": "x", "env": {"MODE": "fast", "n": [True, None, {"k": 1e-3}]}, "page[size]": 3},
]
BAD = [
    {},
    {"text": "x", "other": 1},
    *(
        {"text": "x", key: value}
        for key, value in [
            ("code", "AB/1234"),
            ("code", "ab/1"),
            ("day", "2023-02-29"),
            ("mail", f"a@{'b' * 64}.no"),
            ("unit", "mile"),
            ("count", 4),
            ("count", 5.5),
            ("flag", 1),
            ("either", 3),
            ("ids", [1, 1]),
            ("tree", {"name": "a"}),
            ("fixed", {"a": [1]}),
        ]
    ),
]


def offered(name, schema=SCHEMA, **options):
    return ToolCalls((Tool("f", json.dumps(schema)),), name, required=True, **options)


def written(name, arguments):
    return FORMATS[name].write([("f", json.dumps(arguments, ensure_ascii=False))])


def arguments_of(constraint, chunks):
    _, [(_, arguments)], cut_off = parse(constraint, chunks)
    assert not cut_off
    return json.loads(arguments)


@pytest.mark.parametrize("name", NAMES)
def test_each_argument_meets_its_schema_and_is_read_back(either, name):
    grammar = either[0].compile_now(offered(name))
    assert [each for each in GOOD + BAD if grammar.check(written(name, each)).accepted] == GOOD
    for arguments in GOOD:
        text = written(name, arguments)
        assert arguments_of(offered(name), [text]) == arguments_of(offered(name), text) == arguments


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        (
            "qwen_3_coder",
            "<tool_call>\n<function=f>\n<parameter=text>\na\nb</parameter>\n<parameter=flag>\nTrue\n</parameter>\n"
            "<parameter=note>\nNone\n</parameter>\n</function>\n</tool_call>",
            {"text": "a\nb", "flag": True, "note": None},
        ),
        (
            "glm_4_5",
            "<tool_call>f\n<arg_key>text</arg_key>\n<arg_value>5</arg_value>\n<arg_key>ids</arg_key>\n"
            "<arg_value>[1, 2]</arg_value>\n</tool_call>",
            {"text": "5", "ids": [1, 2]},
        ),
        (
            "gemma_4",
            '<|tool_call>call:f{count:7,env:{a b:[<|"|>"<|"|>,true]},text:<|"|>x:y,z}<|"|>}<tool_call|>',
            {"count": 7, "env": {"a b": ['"', True]}, "text": "x:y,z}"},
        ),
        (
            "lfm_2",
            "<|tool_call_start|>[f(text='it\\'s \"a\"\\n)', unit='km/h', code='AB/1', flag=True, "
            "env={'a': None, \"b\": ['c']})]<|tool_call_end|>",
            {
                "text": 'it\'s "a"\n)',
                "unit": "km/h",
                "code": "AB/1",
                "flag": True,
                "env": {"a": None, "b": ["c"]},
            },
        ),
    ],
)
def test_calls_as_the_models_write_them(special, name, text, arguments):
    assert special[0].compile_now(offered(name)).check(text).accepted
    assert arguments_of(offered(name), text) == arguments


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("wanted", "fallback"),
    [
        ({"text": "x", "ids": [1, 1]}, {"text": "x", "ids": [1, 2]}),
        ({"text": "x", "mail": f"a@{'b' * 64}.no"}, {"text": "x", "mail": "c@d.se"}),
    ],
)
def test_a_failed_value_check_is_taken_back(special, name, wanted, fallback):
    compiler, vocabulary = special
    guide = compiler.compile_now(offered(name, parallel=False)).guide()
    model = preferring(vocabulary, written(name, wanted), written(name, fallback))
    reply = generate(guide, vocabulary, model, 300)
    assert reply.stopped, decode(vocabulary, reply.tokens)
    jsonschema_rs.validate(
        SCHEMA, arguments_of(offered(name), [decode(vocabulary, reply.tokens)]), validate_formats=True
    )


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=1, phases=[Phase.generate])
@given(random=st.randoms(use_true_random=True), limit=st.integers(60, 90))
def test_random_replies_close_validly(special, name, random, limit):
    compiler, vocabulary = special
    constraint = offered(name, parallel=False)
    reply = generate(
        compiler.compile_now(constraint).guide(limit), vocabulary, wandering(vocabulary, random), limit
    )
    assert reply.stopped, decode(vocabulary, reply.tokens)
    jsonschema_rs.validate(SCHEMA, arguments_of(constraint, [decode(vocabulary, reply.tokens)]))


@pytest.mark.parametrize("name", [*NAMES, "qwen_3"])
def test_a_quote_is_a_passage_of_the_source(special, name):
    compiler, vocabulary = special
    source, constraint = (
        'Press the "Start" key twice.',
        offered(name, record(q={"type": "string"}), quote=True),
    )
    grammar = compiler.compile_now(constraint)
    values = ['the "Start" key', "the Stop key", "Pres"]
    assert [grammar.check(written(name, {"q": q}), source).accepted for q in values] == [True, False, False]
    model = preferring(vocabulary, *(written(name, {"q": q}) for q in ("Press any key", "Press the")))
    reply = generate(grammar.guide(source=source), vocabulary, model, 100)
    assert arguments_of(constraint, [decode(vocabulary, reply.tokens)]) == {"q": "Press the"}


@pytest.mark.parametrize("name", [*NAMES, "qwen_3"])
def test_key_order_applies(special, name):
    schema = record(b={"type": "integer"}, a={"type": "integer"})
    text = written(name, {"a": 1, "b": 2})
    orders = ("declared", "auto", "any")
    accepted = [
        special[0].compile_now(offered(name, schema, key_order=o)).check(text).accepted for o in orders
    ]
    assert accepted == [False, name == "gemma_4", True]


@pytest.mark.parametrize("name", NAMES)
def test_a_string_streams_and_says_where_it_was_written(name):
    text = written(name, {"text": "one two"})
    parts = CallParser(offered(name)).feed(text[: text.index(" two")])
    start = len(text[: text.index("one")].encode())
    assert parts[-1] == Arguments(0, "one", start, start + 3)


@pytest.mark.parametrize(
    ("name", "schema", "reason"),
    [
        ("qwen_3_coder", record(**{"a>b": {}}), "parameter name 'a>b'"),
        ("qwen_3_coder", record(a={"const": "</parameter>"}), "any value of the parameter `a`"),
        ("glm_4_7", {"enum": [{"a": 1}]}, "listed as a whole"),
        ("gemma_4", record(**{"a:b": {}}), "the key 'a:b'"),
    ],
)
def test_what_a_notation_cannot_hold_is_refused(compiler, name, schema, reason):
    with pytest.raises(ConstraintRefused, match=f"tool `f`.*no way to write.*{reason}"):
        compiler.compile_now(offered(name, schema))
