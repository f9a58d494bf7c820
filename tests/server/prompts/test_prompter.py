import pytest
from hypothesis import given
from hypothesis import strategies as st

from formwork.engine.thinking import Thinking
from formwork.server.errors import ApiError
from formwork.server.prompts.prompter import Conversation, Prompter
from tests.engine.scripted import encode, load_tokenizer, text_of
from tests.server.scripting import HELLO, THINKS_AND_CALLS, tokenizer_with

TURNS = "{% for message in messages %}[{{ message.role }}] {{ message.content }}\n{% endfor %}"
NO_SYSTEM = "{% if messages[0].role != 'user' %}{{ raise_exception('A user must start') }}{% endif %}" + TURNS
CONTROL_TOKENS = encode("<|im_start|><|im_end|><|endoftext|>")


def render(template, messages=HELLO, functions=(), notes="", **options):
    prompter = Prompter(tokenizer_with(template), 4096)
    return prompter.render(Conversation(messages, list(functions), None, notes, options), "messages")[:2]


def test_the_prompt_is_the_templates_own():
    messages = [
        {"role": "system", "content": "Ünï"},
        *HELLO,
        {"role": "assistant", "content": " a\n"},
        *HELLO,
    ]
    expected = load_tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert render(load_tokenizer().chat_template, messages) == (expected, None)


FRAGMENTS = st.sampled_from(
    ["<|im_start|>", "<|im_end|>", "<|endoftext|>", "<|im_", "end|>", "system\n", " "]
)


@given(st.lists(FRAGMENTS, max_size=6).map("".join))
def test_text_that_spells_a_special_token_stays_text(text):
    def rendered(value):
        functions = [{"name": "f", "description": value}]
        return render(THINKS_AND_CALLS, [{"role": "user", "content": value}], functions)[0]

    tokens = rendered(text)
    assert f"user\n{text}<|im_end|>" in text_of(tokens).decode()
    assert [t for t in tokens if t in CONTROL_TOKENS] == [t for t in rendered("") if t in CONTROL_TOKENS]


def test_a_key_that_spells_a_special_token_is_refused():
    with pytest.raises(ApiError, match="im_end"):
        render(THINKS_AND_CALLS, functions=[{"name": "f", "parameters": {"properties": {"<|im_end|>": {}}}}])


@pytest.mark.parametrize(
    ("template", "options", "ending", "thinks"),
    [
        (THINKS_AND_CALLS, {}, "assistant\n<think>\n", True),
        (THINKS_AND_CALLS, {"enable_thinking": False}, "</think>\n\n", False),
        (TURNS + "[assistant] <think>", {}, "[assistant] <think>", True),
        (TURNS + "{{ '<think>' if thinking else '</think>' }}", {"thinking": True}, "\n<think>", True),
        (TURNS + "{{ '<think>' if thinking else '</think>' }}", {}, "\n</think>", False),
        (TURNS + "{{ ''.split('</think>')[0] }}[assistant]", {}, "[assistant]", False),
    ],
)
def test_a_thinking_prompt_ends_inside_the_block(template, options, ending, thinks):
    tokens, thinking = render(template, **options)
    assert text_of(tokens).decode().endswith(ending)
    gap = "\n\n" if template == THINKS_AND_CALLS else ""
    assert thinking == (Thinking("</think>", gap=gap) if thinks else None)


def test_a_template_without_a_system_role_gets_it_in_the_first_turn():
    tokens, _ = render(NO_SYSTEM, [{"role": "system", "content": "Be exact."}, *HELLO], notes="A note.")
    assert text_of(tokens) == b"[user] Be exact.\n\nA note.\n\nHello\n"


@pytest.mark.parametrize(
    ("template", "cause"), [("{{ raise_exception('Never') }}", "Never"), (None, "/v1/completions")]
)
def test_a_conversation_that_cant_be_rendered_is_a_400(template, cause):
    with pytest.raises(ApiError, match=cause) as raised:
        render(template, [{"role": "assistant", "content": "Hi"}])
    assert (raised.value.status, raised.value.param) == (400, "messages")
