import asyncio
import gc
import json
import re
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from pydantic import BaseModel, field_validator

import formwork
from formwork import LLM, ApiError, AsyncLLM, ParseError, Quote
from tests.engine.scripted import says
from tests.server.scripting import CHAT, HELLO, json_format, scripted_server
from tests.waiting import wait_until


class Person(BaseModel):
    name: str
    age: int


ADA = Person(name="Ada", age=36)
GREEDY = {"temperature": 0}


def echo_number(prompt):
    number = re.findall(r"#(\d+)", prompt)[-1]
    return json.dumps({"name": "x " * (9 - int(number) % 9), "age": int(number)})


@pytest.fixture
def llm(runner):
    with LLM() as llm:
        yield llm


def test_chat_gives_what_http_gives(llm):
    fields = {"response_format": json_format(Person.model_json_schema()), "logprobs": True, "n": 2, **GREEDY}
    with scripted_server() as server:
        server.say('{"name": "Ada", "age": 36}')
        expected = server.post(CHAT, messages=HELLO, **fields).json()
    reply = llm.chat(HELLO, **fields).model_dump(exclude_unset=True)
    assert reply.keys() == expected.keys()
    assert reply["choices"] == expected["choices"]
    assert reply["usage"]["total_tokens"] == expected["usage"]["total_tokens"]


def test_a_class_gives_an_instance_and_a_reply_can_be_sent_back(llm):
    message = llm.chat("Who?", response_format=Person, **GREEDY).choices[0].message
    assert message.parsed == ADA
    first, second = (llm.chat(turns, **GREEDY) for turns in (HELLO, [*HELLO, message, *HELLO]))
    assert second.usage.prompt_tokens > first.usage.prompt_tokens + 10


def test_tool_calls_are_typed(llm):
    function = {"name": "stop", "parameters": {"properties": {"now": {"const": True}}, "required": ["now"]}}
    tools = [{"type": "function", "function": function}]
    reply = llm.chat(HELLO, tools=tools, tool_choice="required", parallel_tool_calls=False, **GREEDY)
    (call,) = reply.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("stop", {"now": True})


def test_quote_marks_its_string():
    class Receipt(BaseModel):
        shop: Quote
        items: list[Quote]
        note: Quote | None

    shop, items, note = Receipt.model_json_schema()["properties"].values()
    assert shop["x-quote"] is items["items"]["x-quote"] is note["anyOf"][0]["x-quote"] is True


def test_failures_name_their_cause(llm, runner, monkeypatch):
    class Adult(Person):
        @field_validator("age")
        @classmethod
        def old_enough(cls, age):
            raise ValueError("too young")

    with pytest.raises(ApiError, match="`temperature`") as refusal:
        llm.chat(HELLO, temperature=-1)
    assert (refusal.value.status, refusal.value.param) == (400, "temperature")
    with pytest.raises(ApiError, match="`temperature`"):
        list(llm.stream(HELLO, temperature=-1))
    with pytest.raises(ParseError, match="cut off at 3 tokens") as cut:
        llm.chat(HELLO, response_format=Person, max_tokens=3)
    assert cut.value.completion.choices[0].finish_reason == "length"
    with pytest.raises(ParseError, match="too young"):
        llm.chat(HELLO, response_format=Adult, **GREEDY)
    with pytest.raises(TypeError, match="'max_runing' is not an option"):
        LLM(max_runing=2)
    with pytest.raises(ValueError, match="max_running"):
        LLM(max_running=0)

    monkeypatch.setattr("formwork.server.service.read_body", lambda *_: 1 / 0)
    with pytest.raises(ApiError) as failure:
        llm.chat(HELLO)
    assert isinstance(failure.value.__cause__, ZeroDivisionError)


def test_a_missing_model_is_refused_by_name(tmp_path):
    with pytest.raises(formwork.ModelRefused, match="nowhere"):
        LLM(tmp_path / "nowhere")


def test_a_batch_is_in_order_and_batched_however_small_the_queue(runner):
    runner.script = says(echo_number)
    with LLM(max_running=4, max_waiting=0) as llm:
        replies = llm.chat_batch((f"#{n}" for n in range(40)), response_format=Person, **GREEDY)
    assert [reply.choices[0].message.parsed.age for reply in replies] == list(range(40))
    assert max(map(len, runner.passes)) == 4


def test_one_failure_in_a_batch_is_raised_with_its_index_or_returned(llm):
    conversations = [HELLO, [{"role": "nobody"}], HELLO]
    with pytest.raises(ApiError, match="index 1"):
        llm.chat_batch(conversations, **GREEDY)
    results = llm.chat_batch(conversations, return_exceptions=True, **GREEDY)
    assert [type(result) is ApiError for result in results] == [False, True, False]


def test_only_a_long_batch_shows_progress(llm, runner, capsys, monkeypatch):
    monkeypatch.setattr("formwork.server.library.base._QUIET_SECONDS", 60)
    llm.chat_batch([HELLO], max_tokens=1)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("formwork.server.library.base._QUIET_SECONDS", 0)
    llm.chat_batch([HELLO], max_tokens=1, progress=False)
    assert capsys.readouterr().err == ""
    llm.chat_batch([HELLO] * 3, max_tokens=1)
    assert "3/3" in capsys.readouterr().err


def test_a_stream_joins_to_the_reply_and_leaving_it_ends_the_request(llm, runner):
    chunks = list(llm.stream(HELLO, response_format=Person, stream_options={"include_usage": True}, **GREEDY))
    text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
    assert Person.model_validate_json(text) == ADA and chunks[-1].usage.completion_tokens > 0

    runner.seconds_a_pass = 0.01
    engine = llm._session._service.engine
    for _ in llm.stream(HELLO, min_tokens=3000):
        break
    wait_until(lambda: engine.load().running == engine.load().waiting == 0)


async def test_it_works_in_a_running_loop_and_from_many_threads(llm):
    def ask(_):
        return llm.chat(HELLO, response_format=Person, **GREEDY).choices[0].message.parsed

    with ThreadPoolExecutor(4) as threads:
        assert [ask(0), *threads.map(ask, range(4))] == [ADA] * 5


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
def test_everything_is_freed(runner, closed):
    def alive():
        return {*threading.enumerate(), *psutil.Process().children()}

    before = alive()
    llm = LLM()
    llm.chat(HELLO, structured_outputs={"grammar": 'root ::= "a"'})
    engine = weakref.ref(llm._session._service.engine)
    assert alive() - before
    if closed:
        llm.close()
        llm.close()
        assert engine() is None
        with pytest.raises(RuntimeError, match="closed"):
            llm.chat(HELLO)
    else:
        del llm
    wait_until(lambda: not alive() - before, seconds=10)
    gc.collect()
    assert engine() is None


LEAVES_A_STREAM_OPEN = """
import formwork.engine.loading
from tests.engine.scripted import ScriptedRunner, says, scripted_engine

runner = ScriptedRunner(says("Hello"))
runner.seconds_a_pass = 0.01
formwork.engine.loading.load_engine = lambda *_, **__: scripted_engine(runner)
llm = formwork.LLM()
chunks = llm.stream("Hi", min_tokens=3000)
print(next(chunks).choices[0].delta.role)
"""


def test_a_script_may_end_in_mid_reply():
    command = [sys.executable, "-c", LEAVES_A_STREAM_OPEN]
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (0, "assistant\n")
    assert "Traceback" not in ended.stderr


async def test_the_async_api_has_the_same_methods(runner):
    runner.script = says(echo_number)
    async with AsyncLLM() as llm:
        one, two = await asyncio.gather(
            *(llm.chat(f"#{n}", response_format=Person, **GREEDY) for n in (1, 2))
        )
        assert (one.choices[0].message.parsed.age, two.choices[0].message.parsed.age) == (1, 2)
        good, bad = await llm.chat_batch(["#3", []], response_format=Person, return_exceptions=True, **GREEDY)
        assert good.choices[0].message.parsed.age == 3 and isinstance(bad, ApiError)
        pieces = [chunk.choices[0].delta.content or "" async for chunk in llm.stream("#4", **GREEDY)]
        assert json.loads("".join(pieces))["age"] == 4

        runner.seconds_a_pass = 0.01
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(llm.chat("#5", min_tokens=3000), 0.1)
        engine = llm._session._service.engine
        wait_until(lambda: engine.load().running == 0)


def test_the_async_api_needs_no_with_and_outlives_a_loop(runner):
    llm = AsyncLLM()
    for _ in range(2):
        assert asyncio.run(llm.chat(HELLO, response_format=Person, **GREEDY)).choices[0].message.parsed == ADA
    asyncio.run(llm.close())


def test_every_public_name_is_there():
    assert all(getattr(formwork, name) for name in formwork.__all__)
    assert not hasattr(formwork, "Nothing")
