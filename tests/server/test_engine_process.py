"""The server over an engine in a process of its own, as on a GPU."""

import json
import os
import signal
import subprocess
import sys

import openai
import psutil
import pytest

from formwork.engine.errors import ModelRefused
from formwork.engine.loading import load_engine
from formwork.engine.opening import open_engine
from formwork.engine.options import EngineOptions
from formwork.engine.process.client import EngineClient
from formwork.server.service import Service
from tests.engine.scripted import ScriptedRunner, says, scripted_engine
from tests.engine.vision.cases import Noise, save_multimodal_model
from tests.model import MODEL
from tests.server.harness import serving
from tests.server.media.test_inline import data_url, saved
from tests.waiting import has_ended, wait_until

OPTIONS = EngineOptions(model=MODEL)
SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
ENDLESS = {"model": "any", "messages": [{"role": "user", "content": "Go on."}], "stream": True}


def load_scripted(options, progress):
    progress("Loading the script")
    script = says(lambda prompt: "and on " * 2000 if "Go on." in prompt else '{"name": "Ada"}')
    return scripted_engine(ScriptedRunner(script, seconds_a_pass=0.005), speculate=False)


def refuse_to_load(options, progress):
    raise ModelRefused("This model can't be run.")


def exit_while_loading(options, progress):
    os._exit(3)


def ask(server, schema=SCHEMA, **fields):
    return server.client.chat.completions.create(
        model="any",
        messages=[{"role": "user", "content": "It is Ada."}],
        response_format={"type": "json_schema", "json_schema": {"name": "person", "schema": schema}},
        temperature=0,
        **fields,
    )


@pytest.fixture(scope="module")
def server():
    progress = []
    with serving(EngineClient(OPTIONS, progress.append, load_scripted)) as served:
        assert progress == ["Loading the script"]
        yield served
    assert not psutil.pid_exists(served.engine.pid)


def test_replies_come_with_their_logprobs_evidence_and_metrics(server):
    reply = ask(server, n=2, logprobs=True, extra_body={"evidence": True})
    for choice in reply.choices:
        assert json.loads(choice.message.content) == {"name": "Ada"}
        assert "".join(each.token for each in choice.logprobs.content) == choice.message.content
        assert choice.evidence[0]["span"] == {"message": 0, "start": 6, "end": 9, "text": "Ada"}
    assert server.metric("generation_tokens_total") >= reply.usage.completion_tokens
    assert server.metric("grammar_compiles_total") >= 1


def test_a_refusal_keeps_its_field_and_its_place(server):
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(server, {"properties": {"name": {"type": "text"}}})
    assert refusal.value.code == "constraint_refused"
    assert refusal.value.body["pointer"].startswith("/properties/name")
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(server, logit_bias={"999999": 1})
    assert refusal.value.param == "logit_bias"


def test_a_client_that_leaves_frees_its_place(server):
    with server.client.chat.completions.create(**ENDLESS) as stream:
        next(stream)
        wait_until(lambda: server.metric("num_requests_running") == 1)
    wait_until(lambda: server.metric("num_requests_running") == 0, seconds=5)


def test_when_the_process_dies_health_and_every_request_say_so():
    with serving(EngineClient(OPTIONS, loader=load_scripted)) as server:
        streams = [server.client.chat.completions.create(**ENDLESS) for _ in range(2)]
        os.kill(server.engine.pid, signal.SIGKILL)
        for stream in streams:
            with pytest.raises(openai.APIError, match="ended by signal 9"):
                list(stream)
        health = server.http.get("/health")
        assert health.status_code == 503 and "ended by signal 9" in health.text
        with pytest.raises(openai.InternalServerError, match="ended by signal 9"):
            ask(server)


@pytest.mark.parametrize(
    ("loader", "reason"), [(refuse_to_load, "can't be run"), (exit_while_loading, "ended with status 3")]
)
def test_a_failure_to_load_is_given_with_its_reason(loader, reason):
    with pytest.raises(ModelRefused, match=reason):
        EngineClient(OPTIONS, loader=loader)


def test_the_process_ends_with_a_client_that_is_killed():
    program = (
        "import os; from formwork.engine.process.client import _spawn; "
        "process, channel = _spawn(); print(process.pid, flush=True); os.kill(os.getpid(), 9)"
    )
    pid = int(subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE).stdout)
    wait_until(lambda: has_ended(pid))


async def test_a_real_model_reads_an_image_as_it_does_in_one_process(tmp_path):
    async def answer(engine):
        part = {"type": "image_url", "image_url": {"url": data_url(saved(Noise(16, 16).pixels()))}}
        body = {"messages": [{"role": "user", "content": [part]}], "max_tokens": 4, "temperature": 0}
        async with engine:
            service = Service(engine, "tiny")
            reply = await service.answer(
                "/v1/chat/completions", json.dumps(body | {"logprobs": True}).encode()
            )
            service.close()
        return reply["choices"]

    save_multimodal_model("qwen3_5_vl", tmp_path)
    options = EngineOptions(model=str(tmp_path), device="cpu", kv_cache_tokens=1024, engine_process="on")
    apart = open_engine(options)
    assert apart.pid != os.getpid()
    assert await answer(apart) == await answer(load_engine(options))
