"""`formwork cluster` with two replicas of the real model, on a Ray of its own."""

import json
import shutil
from ipaddress import ip_address

import httpx
import pytest
from openai import APIError, BadRequestError, NotFoundError, OpenAI
from pydantic import BaseModel

from benchmarks.launch import MODEL, launch
from formwork.server.limits import BODY_BYTES
from tests.operations.tools import run
from tests.waiting import has_ended, wait_until

pytest.importorskip("ray.serve", reason="the cluster extra is not installed")
# Ray lowers its workers' priority, so other tests would starve them.
pytestmark = pytest.mark.alone

KEY = "cluster-key"
HELLO = [{"role": "user", "content": "Tell a story."}]


class Town(BaseModel):
    coastal: bool


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("elsewhere")
    for name in ("server", "engine", "grammar"):
        (folder / f"{name}.py").write_text("raise SystemExit('The wrong module was imported.')")
    flags = ["--replicas=2", "--device=cpu", "--kv-cache-tokens=4096", f"--api-key={KEY}"]
    with launch("cluster", MODEL, *flags, cwd=folder) as server:
        wait_until(lambda: httpx.get(f"{server.url}/health").json().get("replicas") == 2, 200)
        yield server


@pytest.fixture
def client(cluster):
    with OpenAI(base_url=f"{cluster.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


def endless(client, **options):
    options = {"max_tokens": 3000, "extra_body": {"min_tokens": 3000}, **options}
    return client.chat.completions.create(model="any", messages=HELLO, **options)


def test_a_structured_stream_is_valid_and_returns_to_its_replica(client):
    replicas = set()
    for _ in range(6):
        with client.chat.completions.stream(model="any", messages=HELLO, response_format=Town) as stream:
            assert isinstance(stream.get_final_completion().choices[0].message.parsed, Town)
            replicas.add(stream._response.headers["x-formwork-replica"])
    assert len(replicas) == 1


def test_an_earlier_response_is_found_again(client):
    earlier = None
    for turn in range(6):
        earlier = client.responses.create(
            model="any",
            input=f"Say {turn}.",
            max_output_tokens=2,
            temperature=0,
            previous_response_id=earlier and earlier.id,
        )
        assert earlier.output_text
        assert client.responses.retrieve(earlier.id).output_text == earlier.output_text
    client.responses.delete(earlier.id)
    with pytest.raises(NotFoundError):
        client.responses.retrieve(earlier.id)


def test_tokens_arrive_as_they_are_made_and_leaving_frees_the_engine(cluster, client):
    with endless(client, stream=True) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
        assert cluster.metric("num_requests_running") == 1
    wait_until(lambda: cluster.metric("kv_cache_usage_perc") == 0, pause=0.2)

    with pytest.raises(APIError, match="timed out"):
        endless(client, timeout=1.5)
    wait_until(lambda: cluster.metric("kv_cache_usage_perc") == 0, pause=0.2)
    assert sum(s.value for s in cluster.samples() if s.labels.get("code") == "client_left") == 2


def test_refusals_and_pages_are_those_of_one_server(cluster, client):
    with pytest.raises(BadRequestError, match="temperature"):
        endless(client, temperature=-1)
    assert httpx.get(f"{cluster.url}/v1/models").status_code == 401
    assert "<html" in httpx.get(cluster.url).text
    headers = {"authorization": f"Bearer {KEY}", "x-request-id": "mine"}
    for body, code in ((b"{", "invalid_json"), (json.dumps("x" * BODY_BYTES), "body_too_large")):
        reply = httpx.post(f"{cluster.url}/v1/responses", content=body, headers=headers, timeout=30)
        assert (reply.json()["error"]["code"], reply.headers["x-request-id"]) == (code, "mine")


def test_each_replica_has_its_own_metrics(cluster):
    healthy = {s.labels["replica"]: s.value for s in cluster.samples() if s.name == "formwork_engine_healthy"}
    assert list(healthy.values()) == [1, 1]
    if shutil.which("promtool"):
        run("promtool", "check", "metrics", stdin=httpx.get(f"{cluster.url}/metrics").text)


def test_every_socket_is_on_loopback(cluster):
    sockets = [socket for process in cluster.family() for socket in process.net_connections()]
    listening = {ip_address(s.laddr.ip.removeprefix("::ffff:")) for s in sockets if s.status == "LISTEN"}
    assert listening
    assert all(address.is_loopback for address in listening)
    # Ray's API server is the process that would probe for a cloud.
    assert not any("dashboard.py" in part for process in cluster.family() for part in process.cmdline())


def test_sigterm_lets_a_request_finish_and_leaves_no_process(cluster, client):
    family = cluster.family()
    with endless(client, stream=True, max_tokens=100, extra_body={"min_tokens": 100}) as stream:
        next(stream)
        cluster.process.terminate()
        assert list(stream)[-1].choices[0].finish_reason == "length"
    assert cluster.process.wait(60) == 0
    wait_until(lambda: all(has_ended(process.pid) for process in family))
