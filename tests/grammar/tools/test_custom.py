import json

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from formwork.grammar.constraints import Lark, Regex, Tool, ToolCalls
from formwork.grammar.errors import ConstraintRefused
from formwork.grammar.tools.formats import FORMATS
from tests.grammar.tools.replies import parse
from tests.grammar.walks import decode, generate, record, wandering, writing

INPUT = json.dumps(record(input={"type": "string"}))
PATCH = Lark('start: "*** Begin" LF line+ "*** End" LF?\nline: ("+" | "-") /.*/ LF\nLF: "\\n"')
CODE = Regex(r'[a-c]{1,3}"\\\n[0-9]')
TOOLS = (Tool("patch", INPUT, grammar=PATCH), Tool("code", INPUT, grammar=CODE), Tool("free", INPUT))
NAMES = ["qwen_3", "qwen_3_coder", "gemma_4", "lfm_2"]
GOOD = "*** Begin\n+print(\"a\\b\", 'é') <p>\n-\tx\n*** End"


def written(name, *calls):
    return FORMATS[name].write(
        (tool, json.dumps({"input": text}, ensure_ascii=False)) for tool, text in calls
    )


@pytest.mark.parametrize("name", NAMES)
def test_an_input_is_held_to_its_tools_grammar(special, name):
    grammar = special[0].compile_now(ToolCalls(TOOLS, name))
    good = [("patch", GOOD), ("patch", GOOD + "\n"), ("code", 'ab"\\\n7'), ("free", "anything")]
    bad = [
        ("patch", ""),
        ("patch", GOOD[:-1]),
        ("patch", GOOD + "!"),
        ("patch", "x" + GOOD),
        ("code", 'ab"\\n7'),
    ]
    assert [call for call in good + bad if grammar.check(written(name, call)).accepted] == good
    assert grammar.check(written(name, *good)).accepted
    assert not grammar.check(written(name, good[0], bad[0])).accepted


@pytest.mark.parametrize("name", NAMES)
def test_the_models_own_tokens_stay_legal(special, name):
    compiler, vocabulary = special
    text = written(name, ("patch", GOOD))
    reply = generate(
        compiler.compile_now(ToolCalls(TOOLS, name)).guide(), vocabulary, writing(vocabulary, text), 99
    )
    assert decode(vocabulary, reply.tokens) == text


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=2, phases=[Phase.generate])
@given(random=st.randoms(use_true_random=True))
def test_whatever_the_masks_allow_is_valid(special, name, random):
    compiler, vocabulary = special
    constraint = ToolCalls(TOOLS[1:2], name, required=True, parallel=False)
    reply = generate(compiler.compile_now(constraint).guide(), vocabulary, wandering(vocabulary, random), 200)
    _, [(_, arguments)], _ = parse(constraint, [decode(vocabulary, reply.tokens)])
    assert reply.stopped and compiler.compile_now(CODE).check(json.loads(arguments)["input"]).accepted


def test_a_broken_grammar_names_its_tool(compiler):
    with pytest.raises(ConstraintRefused, match="grammar of the tool `bad`"):
        compiler.compile_now(ToolCalls((Tool("bad", INPUT, grammar=Lark("start: missing")),), "plain"))
