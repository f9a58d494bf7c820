"""Small templates in the manner of each family's, with a scripted model behind a real server."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.server.prompts.conversations import ASK, CALL, result
from tests.server.prompts.families import (
    ANSWER,
    GEMMA_4,
    GPT_OSS,
    MINISTRAL,
    PHI_4,
    THOUGHT,
    assert_speaks_its_format,
    speaking,
    with_markers,
)
from tests.server.scripting import CITY, WEATHER, json_format, refusal


def turns(call):
    return (
        "{{ tools | tojson if tools }}{% for message in messages %}({{ message.role }}) {{ message.content }}"
        "{% for each in message.tool_calls or [] %}{% set call = each.function %}"
        + call
        + "{% endfor %}{% endfor %}"
    )


@pytest.fixture(scope="module")
def gemma():
    call = (
        "<|tool_call>call:{{ call.name }}{{ '{' }}{% for key, value in call.arguments.items() %}"
        '{{ key }}:<|"|>{{ value }}<|"|>{% endfor %}}<tool_call|>'
    )
    template = "{{ 'Think.' if enable_thinking }}{# <channel|> #}" + turns(call) + "(model)"
    with speaking(with_markers(GEMMA_4.markers), template) as server:
        yield server


@pytest.fixture(scope="module")
def gpt_oss():
    call = (
        " to=functions.{{ call.name }}<|channel|>commentary<|message|>{{ call.arguments | tojson }}<|call|>"
    )
    lead = "Effort: {{ reasoning_effort or 'medium' }}.{# <|channel|>analysis<|message|> #}"
    with speaking(with_markers(GPT_OSS.markers), lead + turns(call) + "<|start|>assistant") as server:
        yield server


@pytest.fixture(scope="module")
def ministral():
    template = (
        "{# [THINK] #}" + turns("[TOOL_CALLS]{{ call.name }}[ARGS]{{ call.arguments | tojson }}") + "(you)"
    )
    with speaking(with_markers(MINISTRAL.markers), template) as server:
        yield server


@pytest.mark.parametrize(
    ("name", "family"), [("gemma", GEMMA_4), ("gpt_oss", GPT_OSS), ("ministral", MINISTRAL)]
)
def test_reasoning_an_answer_and_a_call_are_kept_apart(request, name, family):
    assert_speaks_its_format(request.getfixturevalue(name), family)


def test_tools_in_a_field_of_the_system_message_and_calls_as_text():
    template = (
        "{% for message in messages %}({{ message.role }}) {{ message.content }}"
        "{% if message.tools %}<|tool|>{{ message.tools }}<|/tool|>{% endif %}{% endfor %}(assistant)\n"
    )
    tokenizer = with_markers(PHI_4.markers)
    with speaking(tokenizer, template) as server:
        assert_speaks_its_format(server, PHI_4)
        server.choice(tools=[WEATHER], messages=[ASK, CALL | {"content": "<|tool_call|>"}, result("Tromsø")])
        assert PHI_4.call.replace("Oslo", "Tromsø") in server.prompt
        # The markup's marker is the token, and the message's own text is not.
        assert server.requests[-1].prompt.count(tokenizer.convert_tokens_to_ids("<|tool_call|>")) == 1


@pytest.mark.parametrize("thinks", [True, False])
def test_the_model_decides_whether_it_opens_a_block(gemma, thinks):
    gemma.say(f"<|channel>thought\n{THOUGHT}<channel|>" * thinks + ANSWER)
    expected = (THOUGHT if thinks else None, ANSWER, [])
    assert gemma.reply() == gemma.reply(response_format=json_format(CITY)) == expected


@pytest.mark.parametrize(
    "off", [{"enable_thinking": False}, {"reasoning_effort": "none"}, {"thinking_token_budget": 0}]
)
def test_with_thinking_off_a_block_is_closed_at_once(ministral, gpt_oss, off):
    ministral.say("[THINK]Well")
    gpt_oss.say("Well")
    for server in (ministral, gpt_oss):
        assert server.reply(guided_choice=["Oslo"], **off) == (None, "Oslo", [])


@pytest.mark.parametrize("fields", [{}, {"enable_thinking": True}])
def test_a_tiny_limit_is_not_spent_on_an_empty_block(ministral, gemma, gpt_oss, fields):
    for server, start in ((ministral, "[THINK]"), (gemma, "<|channel>thought\n"), (gpt_oss, "")):
        server.say(f"{start}Well")
        assert server.reply(guided_choice=["In Oslo"], max_tokens=4, **fields) == (None, "In Oslo", [])


def test_a_budget_ends_the_block_with_its_markup(gpt_oss):
    gpt_oss.say("They ask\n<|end|><|start|>assistant<|channel|>final<|message|>Oslo")
    assert gpt_oss.reply(thinking_token_budget=2) == ("They ask", "Oslo", [])


@pytest.mark.parametrize(
    ("effort", "shown", "budget"), [("low", "low", 1024), ("minimal", "low", 256), ("max", "high", None)]
)
def test_an_effort_goes_to_a_template_that_takes_one_and_else_is_a_budget(
    gpt_oss, gemma, effort, shown, budget
):
    for server in (gpt_oss, gemma):
        server.say("Well")
        server.choice(reasoning_effort=effort, max_tokens=1)
    assert gpt_oss.prompt.startswith(f"Effort: {shown}.") and gpt_oss.requests[-1].thinking.budget is None
    assert gemma.prompt.startswith("Think.") and gemma.requests[-1].thinking.budget == budget


def continuing(text):
    return {"messages": [ASK, {"role": "assistant", "content": text}], "continue_final_message": True}


@pytest.mark.parametrize("tools", [[], [WEATHER]])
def test_a_message_is_continued_under_its_constraint(gpt_oss, ministral, tools):
    for server, ending in ((gpt_oss, "<|channel|>final<|message|>"), (ministral, "(you)")):
        server.say('slo"}')
        ask = {"response_format": json_format(CITY), "tools": tools}
        assert server.reply(**continuing('{"city": "O'), **ask) == (None, 'slo"}', [])
        assert server.prompt.endswith(ending + '{"city": "O')
        assert "not the start" in refusal(server.chat(**continuing('{"town'), **ask))["message"]


def test_thinking_is_continued(gemma):
    gemma.say(" on.<channel|>Oslo")
    assert gemma.reply(**continuing("<|channel>thought\nGo")) == (" on.", "Oslo", [])
    assert gemma.prompt.endswith("(model)<|channel>thought\nGo")


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"continue_final_message": True}, "continue_final_message", "assistant's text"),
        ({"reasoning_effort": "great"}, "reasoning_effort", "minimal"),
    ],
)
def test_what_cannot_be_served_is_refused(gemma, fields, param, cause):
    error = refusal(gemma.chat(**fields))
    assert error["param"] == param and cause in error["message"]


def test_sentencepieces_first_space_is_legal_and_no_part_of_the_reply():
    words = ["\u2581", "\u2581Oslo", "\u2581Bern", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.BPE({word: token for token, word in enumerate(words)}, [], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Sequence(
        [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    with speaking(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>"), turns("")) as server:
        server.say(" Oslo")
        assert server.reply() == server.reply(guided_choice=["Bern", "Oslo"]) == (None, "Oslo", [])
        assert server.reply(**continuing("In")) == (None, " Oslo", [])
        assert server.post("/v1/completions", prompt="In").json()["choices"][0]["text"] == " Oslo"
