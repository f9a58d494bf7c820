import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from formwork.grammar.constraints import JsonSchema, Tool, ToolCalls
from formwork.grammar.tools.formats import FORMATS, PLAIN
from formwork.grammar.tools.parser import Arguments, CallParser, CallStart, Content
from tests.grammar.tools.replies import parse

TOOLS = (Tool("get", "{}"), Tool("get_all", "{}"))
AWKWARD = st.lists(st.sampled_from(['"', "\\", "}", "{", "é", " ", "\n", "</tool_call>", '{"tool": "get"']))


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=25)
@given(value=AWKWARD.map("".join), lead=st.sampled_from(["", "On it <{"]), cuts=st.sets(st.integers(1, 250)))
def test_parts_join_to_the_same_however_the_text_is_split(name, value, lead, cuts):
    calls = [("get_all", json.dumps({"a": {"b": value}}, ensure_ascii=False)), ("get", "{}")]
    lead, gap = ("", "") if FORMATS[name].before_answer else (lead, " \n")
    text = lead + gap + FORMATS[name].write(calls)
    chunks = [text[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    assert (
        parse(ToolCalls(TOOLS, name), chunks) == parse(ToolCalls(TOOLS, name), text) == (lead, calls, False)
    )


@pytest.mark.parametrize("text", ["Plain words \n", 'A brace {"too', "", '{"tools": 1}'])
def test_text_without_a_call_is_all_content(text):
    assert parse(ToolCalls(TOOLS, "plain"), text) == (text, [], False)


def test_of_a_written_start_only_calls_are_given_again():
    parser = CallParser(ToolCalls(TOOLS, "plain"), "It is ")
    assert parser.feed("sunny ") + parser.finish() == [Content("sunny"), Content(" ")]
    parts = CallParser(ToolCalls(TOOLS, "plain"), 'Wait. {"tool": "get", "arguments": {').feed("}}")
    assert parts == [CallStart(0, "get"), Arguments(0, "{}", 35, 37)]


def test_content_is_not_held_back_without_cause():
    assert CallParser(ToolCalls(TOOLS, "plain")).feed("It is sunny") == [Content("It is sunny")]


def test_an_answer_may_start_as_a_call_does():
    constraint = ToolCalls(TOOLS, "llama", answer=JsonSchema("{}"))
    answer = '{"name": "get", "age": 3, "pet": {"name": "get", "parameters": {}}}'
    assert parse(constraint, answer) == (answer, [], False)
    assert parse(constraint, FORMATS["llama"].write([("get", "{}")])) == ("", [("get", "{}")], False)


@pytest.mark.parametrize("lead", ["", "\n\n"])
def test_a_call_is_told_from_an_answer_with_or_without_its_blank_line(lead):
    text = lead + FORMATS["deepseek_v4"].write([("get", "{}")]).lstrip()
    assert parse(ToolCalls(TOOLS, "deepseek_v4", answer=JsonSchema("{}")), text) == (
        "",
        [("get", "{}")],
        False,
    )


def test_a_call_is_cut_off_until_its_arguments_close():
    text = PLAIN.write([("get", '{"a": "}"}')] * 2)
    first = text.index("\n")
    constraint = ToolCalls(TOOLS, "plain", required=True)
    whole = [end for end in range(1, len(text) + 1) if not parse(constraint, text[:end])[2]]
    assert whole == [first - 1, first, len(text) - 1, len(text)]
