import json

import jsonschema_rs
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from formwork.grammar.constraints import JsonSchema, Tool, ToolCalls
from formwork.grammar.errors import ConstraintRefused
from formwork.grammar.tools.formats import FORMATS, PLAIN
from formwork.grammar.tools.lark import MAX_CALLS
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
def test_each_format_is_written_with_its_markup_forced(either, name):
    compiler, vocabulary = either
    form = FORMATS[name]
    calls = [CITY] * (1 if form.separator is None else 2)
    lead = "" if form.before_answer else "Let me look.\n"
    text = lead + form.write(calls)
    guide = compiler.compile_now(offered(name)).guide()
    reply = generate(guide, vocabulary, writing(vocabulary, text), 200)
    assert reply.tokens[:-1] == encode(vocabulary, text)
    assert reply.sampled < len(reply.tokens)
    assert parse(offered(name), [decode(vocabulary, reply.tokens)]) == (lead.strip(), calls, False)


@pytest.mark.parametrize("options", [{}, {"required": True}, {"answer": JsonSchema(json.dumps(ANSWER))}])
def test_granites_calls_start_with_either_trigger(either, options):
    constraint = offered("granite_3", **options)
    grammar = either[0].compile_now(constraint)
    for trigger in ("<|tool_call|>", "<tool_call>"):
        text = FORMATS["granite_3"].write([CITY]).replace("<|tool_call|>", trigger)
        assert grammar.check(text).accepted and not grammar.check(text.replace("city", "town")).accepted
        assert parse(constraint, text) == ("", [CITY], False)


def test_json_that_starts_as_llamas_calls_do_is_an_answer(compiler):
    grammar = compiler.compile_now(offered("llama"))
    for text in ['{"name": "Maria"}', '{"name": "get", "age": 3}', 'So: {"name": "getaway"} {"name']:
        assert grammar.check(text).accepted
        assert parse(offered("llama"), text) == parse(offered("llama"), [text]) == (text, [], False)
    assert not grammar.check('{"name": "Maria"} {"name": "get", "parameters": {"city": 1}}').accepted


@pytest.mark.parametrize("answer", [None, JsonSchema(json.dumps(ANSWER))])
def test_harmonys_answer_follows_its_channel(special, answer):
    constraint, text = offered("harmony", answer=answer), '{"title": "commentary to=functions.", "tags": []}'
    grammar = special[0].compile_now(constraint)
    assert grammar.check(f"final<|message|>{text}").accepted and not grammar.check(text).accepted
    assert grammar.check('final<|message|>{"title": "", "tags": [1, 1]}').accepted == (answer is None)
    assert parse(constraint, f"final<|message|>{text}") == (text, [], False)


@pytest.mark.parametrize("strict", [False, True])
def test_an_object_without_properties_is_open_unless_it_is_the_root_or_strict(compiler, strict):
    empty = {"type": "object", "properties": {}}
    tools = (Tool("set", json.dumps(record(env=empty)), strict), Tool("ping", json.dumps(empty), strict))
    grammar = compiler.compile_now(ToolCalls(tools, "plain"))
    assert grammar.check(PLAIN.write([("set", '{"env": {"MODE": "fast"}}')])).accepted != strict
    assert not grammar.check(PLAIN.write([("ping", '{"a": 1}')])).accepted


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


@pytest.mark.parametrize("name", ["plain", "qwen_3_coder"])
def test_128_tools_of_20_parameters_are_served(compiler, name):
    def tool(number):
        kinds = ("string", "integer", "boolean", "number")
        fields = {f"p{number}_{i}": {"type": kinds[i % 4]} for i in range(20)}
        return Tool(f"tool_{number}", json.dumps({"type": "object", "properties": fields}))

    grammar = compiler.compile_now(ToolCalls(tuple(map(tool, range(128))), name))
    assert grammar.check(FORMATS[name].write([("tool_127", '{"p127_1": 4, "p127_19": 0.5}')])).accepted
    assert not grammar.check(FORMATS[name].write([("tool_127", '{"p126_1": 4}')])).accepted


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
