from formwork.grammar.constraints import JsonSchema, Tool, ToolCalls
from formwork.server.prompts.plain import plain_messages

TOOLS = [{"name": "weather", "description": "Météo.", "parameters": {}}, {"name": "finish"}]
OFFERED = tuple(Tool(tool["name"], "{}") for tool in TOOLS)
CALLS = [
    {"id": "a", "function": {"name": "weather", "arguments": '{"city": "Quito"}'}},
    {"id": "b", "function": {"name": "weather", "arguments": {"city": "Lomé"}}},
]
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Weather?"},
    {"role": "assistant", "content": None, "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "a", "content": "Sun"},
    {"role": "tool", "tool_call_id": "b", "content": "Rain"},
]


def test_calls_and_results_become_text_even_without_tools():
    assert [message["content"] for message in plain_messages(HISTORY, [], None)] == [
        "Be brief.",
        "Weather?",
        '{"tool": "weather", "arguments": {"city": "Quito"}}\n'
        '{"tool": "weather", "arguments": {"city": "Lomé"}}',
        "Result of weather: Sun\n\nResult of weather: Rain",
    ]


def test_one_system_turn_describes_the_tools_and_roles_alternate():
    answer = JsonSchema('{"properties": {"summary": {}}}')
    system, *rest = plain_messages(HISTORY, TOOLS, ToolCalls(OFFERED, "plain", answer=answer))
    assert all(text in system["content"] for text in ("Be brief.", "Météo.", "finish", answer.text))
    assert [message["role"] for message in rest] == ["user", "assistant", "user", "assistant", "user"]
    assert rest[-1]["content"].endswith('JSON that starts {"summary"')


def test_each_prompt_extends_the_last_and_names_the_tools_not_yet_used():
    constraint = ToolCalls(OFFERED, "plain", required=True)
    first, second = (plain_messages(HISTORY[:end], TOOLS, constraint) for end in (2, 5))
    assert second[: len(first)] == first
    assert second[-1]["content"].endswith('such as: {"tool": "finish", ...}')
