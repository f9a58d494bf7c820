"""The gateway on a real socket, before a stand-in for Serve's handle. No Ray is started."""

import threading
from types import SimpleNamespace

import anthropic
import openai
import pytest
import uvicorn

from formwork.server.http.listener import bind, local_url
from tests.server.scripting import HELLO
from tests.waiting import wait_until

gateway = pytest.importorskip("formwork.server.cluster.gateway", reason="the cluster extra is not installed")
exceptions = pytest.importorskip("ray.exceptions")


async def starts_a_stream_and_dies(request):
    headers = [(b"content-type", b"text/event-stream")]
    yield [{"type": "http.response.start", "status": 200, "headers": headers}]
    raise exceptions.ActorDiedError()


@pytest.fixture
def url(monkeypatch):
    monkeypatch.setattr(gateway, "keep_replica_on_loopback", lambda: None)
    replicas = SimpleNamespace(options=lambda **_: SimpleNamespace(remote=starts_a_stream_and_dies))
    app = gateway.Gateway(replicas, affinity=True).__serve_build_asgi_app__()
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with bind("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        wait_until(lambda: server.started)
        yield local_url(*listener.getsockname())
        server.should_exit = True
        thread.join(30)


def test_every_sdk_raises_when_the_replica_of_its_stream_is_lost(url):
    ask = {"model": "any", "stream": True}
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        for stream in (
            client.chat.completions.create(**ask, messages=HELLO),
            client.responses.create(**ask, input=HELLO),
        ):
            with pytest.raises(openai.APIError, match="was lost"):
                list(stream)
    with (
        anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as client,
        pytest.raises(anthropic.APIStatusError, match="was lost"),
    ):
        list(client.messages.create(**ask, messages=HELLO, max_tokens=9))
