import pytest

from formwork.grammar.constraints import Tool, ToolCalls
from formwork.grammar.tools.formats import FORMATS
from formwork.server.prompts.prompter import Conversation, Prompter
from formwork.server.prompts.results import with_results_matched
from tests.engine.scripted import load_tokenizer, text_of
from tests.server.prompts.conversations import CONVERSATIONS, missing
from tests.server.scripting import THINKS_AND_CALLS, WEATHER, tokenizer_with

LISTS_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
LISTS_TOOLS_BY_ANOTHER_NAME = "{% set offered = tools %}{{ offered | string }}"
ASKS_FOR_CALLS = '<tool_call>\n{"name": NAME, "arguments": ARGUMENTS}\n</tool_call>'


def turns(shown="true", form=None, arguments="call.function.arguments | tojson"):
    call = FORMATS[form].write([("{{ call.function.name }}", "{{ " + arguments + " }} ")]) if form else ""
    return (
        "{% for message in messages %}{% if " + shown + " %}[{{ message.role }}] {{ message.content }}"
        "{% for call in message.tool_calls or [] %}" + call + "{% endfor %}{% endif %}{% endfor %}"
    )


SYSTEM_MUST_LEAD = (
    "{% for message in messages[1:] if message.role == 'system' %}{{ raise_exception('No') }}{% endfor %}"
)
TEMPLATES = {
    "qwen": (THINKS_AND_CALLS, "qwen_3"),
    "exaone": (LISTS_TOOLS + turns(form="exaone"), "exaone"),
    "llama": (LISTS_TOOLS + turns(form="llama") + "<|start_header_id|>ipython", "llama"),
    "deepseek r1": (LISTS_TOOLS + turns(form="deepseek_r1"), "deepseek_r1"),
    "deepseek v3.1": (LISTS_TOOLS + turns(form="deepseek_v3_1"), "deepseek_v3_1"),
    "drops calls": (LISTS_TOOLS_BY_ANOTHER_NAME + ASKS_FOR_CALLS + turns(), "qwen_3"),
    "drops results": (LISTS_TOOLS + turns("message.role != 'tool'", "qwen_3"), "plain"),
    "lists no tools": (turns(form="qwen_3"), "qwen_3"),
    "wants arguments as text": (
        LISTS_TOOLS + turns("true", "qwen_3", "'' + call.function.arguments"),
        "qwen_3",
    ),
    "unknown markup": (LISTS_TOOLS + "<tool_call>\n<function=" + turns(), "plain"),
    "drops later system messages": (turns("loop.first or message.role != 'system'"), "plain"),
    "drops system messages": (turns("message.role != 'system'"), "plain"),
    "refuses later system messages": (SYSTEM_MUST_LEAD + turns(), "plain"),
}
CALL = {"id": "a", "function": {"name": "weather", "arguments": '{"city": "Tromsø"}'}}
MESSAGES = [
    {"role": "system", "content": "Be exact."},
    {"role": "system", "content": "Be kind."},
    {"role": "user", "content": "Is it cold?"},
    {"role": "assistant", "content": "I will look.", "tool_calls": [CALL]},
    {"role": "tool", "content": "Minus nine.", "tool_call_id": "a"},
    {"role": "assistant", "content": "It is."},
    {"role": "system", "content": "Now use Kelvin."},
    {"role": "user", "content": "How cold?"},
]


def assert_format_and_nothing_lost(template, name):
    prompter = Prompter(tokenizer_with(template), 4096)
    assert prompter.tool_format.name == name
    calls = ToolCalls((Tool("weather", "{}"),), name)
    tokens = prompter.render(Conversation(MESSAGES, [WEATHER], calls), "messages").tokens
    prompt = text_of(tokens).decode()
    texts = [*(message["content"] for message in MESSAGES), WEATHER["description"], "Tromsø"]
    assert {text: prompt.count(text) for text in texts} == dict.fromkeys(texts, 1)
    assert FORMATS[name].before_name + "weather" + FORMATS[name].before_arguments + '{"city": "Tro' in prompt


@pytest.mark.parametrize(("template", "name"), TEMPLATES.values(), ids=TEMPLATES)
def test_the_template_decides_the_format_and_loses_nothing(template, name):
    assert_format_and_nothing_lost(template, name)


def test_the_test_models_template():
    assert_format_and_nothing_lost(load_tokenizer().chat_template, "plain")


def refusing(condition):
    return (
        "{% for message in messages %}{% if "
        + condition
        + " %}{{ raise_exception('No') }}{% endif %}{% endfor %}"
    )


WITH_CALLS = LISTS_TOOLS + turns(form="qwen_3")
IS_TEXT = "message.role in ('user', 'assistant') and not message.tool_calls"
QUIRKS = {
    "none": WITH_CALLS,
    "roles alternate": refusing("loop.previtem and loop.previtem.role == message.role != 'tool'")
    + WITH_CALLS,
    "texts alternate": (
        "{% for message in messages if "
        + IS_TEXT
        + " %}{% if (message.role == 'user') != loop.index is odd %}"
        "{{ raise_exception('No') }}{% endif %}{% endfor %}" + WITH_CALLS
    ),
    "a user is needed": "{{ (messages | selectattr('role', 'eq', 'user') | first).content[:0] }}"
    + WITH_CALLS,
    "one call a turn": refusing("message.tool_calls and message.tool_calls[1]") + WITH_CALLS,
    "no text beside a call": WITH_CALLS.replace(
        "message.content", "'' if message.tool_calls else message.content"
    ),
    "a reasoning field": refusing("message.role == 'assistant' and 'reasoning_content' not in message")
    + WITH_CALLS,
    "a list of tools": "{{ tools | length }}" + WITH_CALLS,
    "descriptions": "{% for tool in tools or [] %}{{ tool.function.description[:0] }}{% endfor %}"
    + WITH_CALLS,
    "typed parameters": (
        "{% for tool in tools or [] %}{% for each in tool.function.parameters.properties.values() %}"
        "{{ each.type + '' }}{% endfor %}{% endfor %}" + WITH_CALLS
    ),
    "only parts": WITH_CALLS.replace("message.content", "message.content[0].text"),
}


@pytest.mark.parametrize("template", QUIRKS.values(), ids=QUIRKS)
def test_ordinary_conversations_are_whole_whatever_the_template_insists_on(template):
    prompter = Prompter(tokenizer_with(template), 4096)
    assert prompter.tool_format.name == "qwen_3"
    lost = {title: missing(prompter, load_tokenizer().decode, each) for title, each in CONVERSATIONS.items()}
    assert not any(lost.values()), lost


def test_a_template_that_needs_no_repair_gets_the_turns_as_they_are():
    prompt = Prompter(tokenizer_with(turns()), 4096).render(
        Conversation(CONVERSATIONS["two user turns"]), "messages"
    )
    assert text_of(prompt.tokens) == b"[system] Be exact.[user] Is it cold?[user] How cold?"


def test_results_without_ids_answer_the_calls_in_order():
    calls = [{"id": "", "function": {"name": name, "arguments": "{}"}} for name in ("a", "b")]
    messages = [
        {"role": "assistant", "content": "", "tool_calls": calls},
        *[{"role": "tool", "content": ""}] * 2,
    ]
    assert [message["name"] for message in with_results_matched(messages)[1:]] == ["a", "b"]


def test_images_become_parts_and_leave_tool_results():
    content = "{% for part in message.content %}{{ part.text or '<' + part.type + '>' }}{% endfor %}"
    template = WITH_CALLS.replace(
        "{{ message.content }}",
        "{% if message.content is string %}{{ message.content }}{% else %}" + content + "{% endif %}",
    )
    question, call, result = MESSAGES[2:5]
    messages = [
        question | {"images": [{"offset": 0}, {"offset": 5}]},
        call,
        result | {"images": [{"offset": 0}]},
    ]
    prompt = text_of(
        Prompter(tokenizer_with(template), 4096).render(Conversation(messages), "messages").tokens
    )
    assert prompt.startswith(b"[user] <image>Is it<image> cold?")
    assert prompt.endswith(b"[tool] [Image 1]Minus nine.[user] [Image 1]<image>")
