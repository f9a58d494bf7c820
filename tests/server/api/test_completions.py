import pytest

from tests.engine.scripted import encode
from tests.server.scripting import events_of, refusal, scripted_server

# The SDK marks this route as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
PROMPT = "<|im_start|>assistant\n"


@pytest.mark.parametrize("prompt", [PROMPT, [PROMPT], encode(PROMPT), [encode(PROMPT)]])
def test_a_prompt_is_text_or_tokens_and_is_used_as_it_is(server, prompt):
    reply = server.client.completions.create(model="any", prompt=prompt, temperature=0)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("Hello there.", "stop")
    assert server.requests[-1].prompt == encode(PROMPT)


def test_streamed_logprobs_join_to_the_whole_ones(server):
    ask = {
        "model": "any",
        "prompt": PROMPT,
        "temperature": 0,
        "logprobs": 2,
        "extra_body": {"speculate": False},
    }
    whole = server.client.completions.create(**ask).choices[0].logprobs
    assert (whole.tokens, whole.text_offset) == (["Hello", " there", "."], [0, 5, 11])
    assert [len(top) for top in whole.top_logprobs] == [2, 2, 2]
    parts = [chunk.choices[0].logprobs for chunk in server.client.completions.create(**ask, stream=True)]
    assert [offset for part in parts for offset in part.text_offset] == whole.text_offset
    assert [value for part in parts for value in part.token_logprobs] == whole.token_logprobs


def test_a_list_of_prompts_is_answered_in_order_however_short_the_queue():
    prompts = [f"{word}{PROMPT}" for word in ("one", "two", "three")]
    with scripted_server(max_running=2, max_waiting=0) as server:
        server.say(lambda prompt: prompt.removesuffix(PROMPT))
        reply = server.client.completions.create(model="any", prompt=prompts, n=2, temperature=0)
    assert [(each.index, each.text) for each in reply.choices] == list(
        enumerate(["one", "one", "two", "two", "three", "three"])
    )
    assert reply.usage.prompt_tokens == sum(len(encode(prompt)) for prompt in prompts)


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("ending", ["Hello", "Hello there.", "Hello world"])
def test_echo_scores_the_prompt_and_lists_every_generated_token(server, ending, max_tokens):
    tokens = encode(PROMPT + ending)
    ask = {"prompt": [tokens, tokens[:1]], "echo": True, "logprobs": 1, "max_tokens": max_tokens}
    choice, shortest = server.post("/v1/completions", **ask).json()["choices"]
    scored = choice["logprobs"]
    assert choice["text"].startswith(PROMPT + ending) and "".join(scored["tokens"]) == choice["text"]
    assert {len(column) for column in scored.values()} == {len(tokens) + max_tokens}
    assert all(map(choice["text"].startswith, scored["tokens"], scored["text_offset"]))
    assert scored["token_logprobs"][0] is None and shortest["logprobs"]["token_logprobs"][0] is None
    last = len(tokens) - 1
    is_greedy = scored["token_logprobs"][last] == max(scored["top_logprobs"][last].values())
    assert is_greedy == (ending != "Hello world")
    assert events_of(server.post("/v1/completions", **ask, stream=True))[0]["choices"] == [choice]


def test_echo_alone_gives_the_prompt_back(server):
    (choice,) = server.post("/v1/completions", prompt="Snow is", echo=True, max_tokens=0).json()["choices"]
    assert (choice["text"], choice["logprobs"]) == ("Snow is", None)


def test_a_streamed_echo_has_the_prompt_once(server):
    chunks = server.client.completions.create(
        model="any", prompt=PROMPT, echo=True, temperature=0, stream=True, extra_body={"speculate": False}
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == f"{PROMPT}Hello there."


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("prompt", ["a"] * 2000),
        ("prompt", ["a", ""]),
        ("prompt", [10**6]),
        ("max_tokens", 0),
        ("tools", [{"name": "f"}]),
    ],
)
def test_what_cant_be_served_is_refused_by_name(server, name, value):
    assert refusal(server.post("/v1/completions", **{"prompt": "a", name: value}))["param"] == name


def test_tokenize_and_detokenize_are_inverses(server):
    text = "<|im_start|>Ünï 日本語 🎉" * 2000
    reply = server.post("/tokenize", prompt=text).json()
    assert reply["tokens"] == encode(text) and reply["count"] == len(reply["tokens"])
    assert server.post("/detokenize", tokens=reply["tokens"]).json() == {"prompt": text}
    assert refusal(server.post("/detokenize", tokens=[10**6]))["param"] == "tokens"
