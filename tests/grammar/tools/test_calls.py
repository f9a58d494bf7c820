import json

import jsonschema_rs
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from formwork.grammar.compiler import Compiler
from formwork.grammar.constraints import JsonSchema, Tool, ToolCalls
from formwork.grammar.errors import ConstraintRefused
from formwork.grammar.tools.formats import FORMATS, PLAIN
from formwork.grammar.tools.lark import MAX_CALLS
from formwork.grammar.vocabulary import Vocabulary
from tests.grammar.tools.replies import parse
from tests.grammar.walks import decode, encode, generate, record, wandering, writing

SCHEMAS = {
    "get": record(city={"$ref": "#/$defs/Item"}) | {"$defs": {"Item": {"type": "string"}}},
    "get_all": record(ids={"type": "array", "uniqueItems": True, "items": {"$ref": "#/$defs/Item"}})
    | {"$defs": {"Item": {"type": "integer"}}},
    "ping": {},
}
TOOLS = tuple(Tool(name, json.dumps(schema)) for name, schema in SCHEMAS.items())
ANSWER = record(title={"type": "string"}, tags={"type": "array", "uniqueItems": True})
CITY = ("get", '{"city": "Quito }"}')


def offered(format="plain", **options):
    return ToolCalls(TOOLS, format, **options)


@pytest.fixture(scope="module")
def special(vocabulary):
    """A compiler and its vocabulary, in which every format's markers are special tokens."""
    tokenizer = Tokenizer.from_str(vocabulary.tokenizer.to_str())
    tokenizer.add_special_tokens(sorted({marker for form in FORMATS.values() for marker in form.markers}))
    vocabulary = Vocabulary(tokenizer, tokenizer.get_vocab_size(), vocabulary.stop_tokens)
    compiler = Compiler(vocabulary)
    yield compiler, vocabulary
    compiler.close()


@pytest.mark.parametrize(
    ("call", "accepted"),
    [
        (CITY, True),
        (("get", '{\n  "city": "Quito"\n}'), True),
        (("get_all", '{"ids": [1, 2]}'), True),
        (("ping", "{}"), True),
        (("get", '{"city": 1}'), False),
        (("get", '{"city": "Quito", "extra": 1}'), False),
        (("get_all", '{"ids": [1, 1]}'), False),
        (("ping", '{"a": 1}'), False),
        (("ping", "[]"), False),
        (("other", "{}"), False),
    ],
)
@pytest.mark.parametrize("required", [True, False])
def test_names_and_arguments_are_enforced(compiler, call, accepted, required):
    grammar = compiler.compile_now(offered(required=required))
    assert grammar.check(PLAIN.write([call])).accepted == accepted
    assert grammar.check(PLAIN.write([CITY, call])).accepted == accepted
    assert grammar.checked_on_close == ("/tools/1/parameters/properties/ids/uniqueItems",)


def test_text_is_free_unless_a_call_is_required(compiler):
    texts = ["", 'Use {"a": 1}.', "Let me look.\n" + PLAIN.write([CITY])]
    assert all(compiler.compile_now(offered()).check(text).accepted for text in texts)
    assert not any(compiler.compile_now(offered(required=True)).check(text).accepted for text in texts)
    assert not compiler.compile_now(offered()).check('Sure. {"tool": "get"').accepted


def test_calls_are_bounded(compiler):
    def most(**options):
        grammar = compiler.compile_now(offered(required=True, **options))
        counts = (1, 2, MAX_CALLS, MAX_CALLS + 1)
        return max(n for n in counts if grammar.check(PLAIN.write([("ping", "{}")] * n)).accepted)

    assert (most(), most(parallel=False)) == (MAX_CALLS, 1)


def test_a_reply_is_a_call_or_an_answer_in_the_schema(compiler):
    grammar = compiler.compile_now(offered(answer=JsonSchema(json.dumps(ANSWER))))
    good = [PLAIN.write([CITY]), '{"title": "a", "tags": [1]}', '{\n"title":"a","tags":[]}']
    bad = ["Sunny", '{"title": "a"}', '{"title": "a", "tags": [1, 1]}', PLAIN.write([("get", "{}")])]
    assert [text for text in good + bad if grammar.check(text).accepted] == good


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("markers", ["text", "special"])
def test_each_format_is_written_with_its_markup_forced(compiler, vocabulary, special, name, markers):
    compiler, vocabulary = special if markers == "special" else (compiler, vocabulary)
    calls = [CITY] if FORMATS[name].separator is None else [CITY, ("ping", "{}")]
    text = "Let me look.\n" + FORMATS[name].write(calls)
    guide = compiler.compile_now(offered(name)).guide()
    reply = generate(guide, vocabulary, writing(vocabulary, text), 200)
    assert reply.tokens[:-1] == encode(vocabulary, text)
    assert reply.sampled < len(reply.tokens) - 3
    assert parse(offered(name), [decode(vocabulary, reply.tokens)]) == ("Let me look.", calls, False)


def test_a_special_marker_cannot_be_spelled_out_in_text(special):
    compiler, vocabulary = special
    guide = compiler.compile_now(offered("qwen_3")).guide()
    assert all(map(guide.accept, encode(vocabulary, "See <tool_call")))
    assert not guide.accept(vocabulary.tokenizer.token_to_id(">"))
    guide.release()


@pytest.mark.parametrize(
    "constraint",
    [
        offered(required=True),
        offered("deepseek_r1", required=True),
        offered("qwen_3", answer=JsonSchema(json.dumps(ANSWER))),
        offered(answer=JsonSchema(json.dumps(ANSWER))),
    ],
)
@settings(max_examples=5, phases=[Phase.generate])
@given(random=st.randoms(use_true_random=True), limit=st.integers(40, 70))
def test_random_replies_close_validly(special, constraint, random, limit):
    compiler, vocabulary = special
    guide = compiler.compile_now(constraint).guide(close_within=limit)
    reply = generate(guide, vocabulary, wandering(vocabulary, random), limit)
    content, calls, cut_off = parse(constraint, [decode(vocabulary, reply.tokens)])
    assert (reply.stopped, cut_off, bool(content)) == (True, False, not calls)
    for schema, text in [(SCHEMAS[name], arguments) for name, arguments in calls] or [(ANSWER, content)]:
        jsonschema_rs.validate(schema, json.loads(text))


def test_128_tools_of_20_parameters_are_served(compiler):
    def tool(number):
        kinds = ("string", "integer", "boolean", "number")
        fields = {f"p{number}_{i}": {"type": kinds[i % 4]} for i in range(20)}
        return Tool(f"tool_{number}", json.dumps({"type": "object", "properties": fields}))

    grammar = compiler.compile_now(ToolCalls(tuple(map(tool, range(128))), "plain"))
    assert grammar.check(PLAIN.write([("tool_127", '{"p127_1": 4, "p127_19": 0.5}')])).accepted
    assert not grammar.check(PLAIN.write([("tool_127", '{"p126_1": 4}')])).accepted


@pytest.mark.parametrize(
    ("tool", "reason"),
    [
        (Tool("bad", '{"properties": {"a": {"$ref": "#/$defs/Item"}}}'), "tool `bad`.*Item"),
        (Tool("bad", '{"type": "string"}'), "tool `bad`.*must describe an object"),
        (Tool("get", "{}"), "2 tools have the name `get`"),
        (Tool('a"b', "{}"), "must be 1 to 128 letters"),
    ],
)
def test_refusals_name_the_tool(compiler, tool, reason):
    with pytest.raises(ConstraintRefused, match=reason):
        compiler.compile_now(ToolCalls((*TOOLS, tool), "plain"))
