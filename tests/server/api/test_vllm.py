"""The fields that vLLM and llama.cpp add to OpenAI's."""

import pytest

from tests.engine.scripted import encode
from tests.server.scripting import CITY, HELLO, THINKS_AND_CALLS, WEATHER, refusal, scripted_server


def test_stop_tokens_end_a_reply_and_ignore_eos_prolongs_it(server):
    choice = server.choice(stop_token_ids=encode("."))
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Hello there", "stop")
    assert server.chat(ignore_eos=True, max_tokens=9).json()["usage"]["completion_tokens"] == 9
    assert refusal(server.chat(ignore_eos=True, regex="a"))["param"] == "ignore_eos"
    assert refusal(server.chat(stop_token_ids=[10**6]))["param"] == "stop_token_ids"


def test_a_prompt_is_truncated_to_its_last_tokens(server):
    server.choice()
    server.choice(truncate_prompt_tokens=5)
    assert server.requests[-1].prompt == server.requests[-2].prompt[-5:]
    long = [{"role": "user", "content": "word " * 5000}]
    server.choice(messages=long, truncate_prompt_tokens=-1, max_tokens=96)
    assert len(server.requests[-1].prompt) == 4000


def test_a_final_message_is_continued_under_a_constraint(server):
    server.say('{"city": "Oslo"}')
    messages = [*HELLO, {"role": "assistant", "content": '{"city": "O'}]
    ask = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    assert server.choice(**ask, guided_json=CITY)["message"]["content"] == 'slo"}'
    assert refusal(server.chat(**ask, regex="[0-9]+"))["param"] == "messages"


def test_llama_cpps_defaults_pass(server):
    assert server.choice(max_tokens=-1, reasoning_format="auto")["finish_reason"] == "stop"
    assert "constraint" not in refusal(server.chat(reasoning_format="none"))["message"]


def test_tokenize_gives_the_prompt_of_a_conversation(server):
    ask = {"messages": HELLO, "tools": [WEATHER]}
    server.choice(**ask)
    reply = server.post("/tokenize", **ask, return_token_strs=True).json()
    assert reply["tokens"] == server.requests[-1].prompt and reply["token_strs"][0] == "<|im_start|>"
    assert refusal(server.post("/tokenize"))["param"] == "prompt"
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"


def test_reasoning_has_both_names_both_ways():
    with scripted_server(THINKS_AND_CALLS) as server:
        server.say("A greeting.\n</think>\n\nHello there.", after="<think>\n")
        message = server.choice()["message"]
        assert message["reasoning"] == message.pop("reasoning_content") == "A greeting."
        server.choice(messages=[*HELLO, message, *HELLO])
        assert "<think>A greeting.</think>" in server.prompt
        server.post("/v1/responses", input="Hi", reasoning={"effort": "none"})
        assert server.requests[-1].thinking is None


def test_the_checkpoints_defaults_fill_only_what_a_request_leaves_out(server, monkeypatch):
    monkeypatch.setattr(server.engine, "generation_config", {"temperature": 0.6, "top_k": 20, "top_p": 0.9})
    reply = server.post("/v1/responses", input="Hi", temperature=None, top_p=1).json()
    sampling = server.requests[-1].sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0.6, 20, 1)
    assert reply["temperature"] == 0.6


@pytest.mark.parametrize(("model", "adapter"), [("legal", 1), ("other", None)])
def test_an_adapter_is_listed_and_picked_by_name(server, monkeypatch, model, adapter):
    options = server.engine.options.model_copy(update={"lora": ["sql=a", "legal=b"]})
    monkeypatch.setattr(server.engine, "options", options)
    base, *adapters = server.client.models.list()
    assert [(each.id, each.parent) for each in adapters] == [("sql", base.id), ("legal", base.id)]
    served = model if adapter else base.id
    assert server.chat(model=model).json()["model"] == server.client.models.retrieve(model).id == served
    assert server.runner.passes[-1][0].adapter == adapter
