"""What the command says when Ray fails it. No Ray is started."""

import socket
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from typer.testing import CliRunner

from benchmarks.launch import free_port
from formwork.server.cli.main import app

running = pytest.importorskip("formwork.server.cluster.running", reason="the cluster extra is not installed")
exceptions = pytest.importorskip("ray.exceptions")


@pytest.fixture
def serve(monkeypatch):
    serve = Mock(status=lambda: SimpleNamespace(proxies={}, applications={}))
    monkeypatch.setattr(running, "serve", serve)
    monkeypatch.setattr(running, "connect", lambda address: nullcontext())
    monkeypatch.setattr(running, "live_nodes", lambda: [{"CPU": 2}])
    monkeypatch.setattr(running, "signal", Mock())
    monkeypatch.setattr(running, "PROXY_SECONDS", 0)
    return serve


def last_words():
    result = CliRunner().invoke(app, ["cluster", f"--port={free_port()}"])
    assert result.exit_code == 1 and isinstance(result.exception, SystemExit)
    return result.stderr.splitlines()[-1]


def test_the_application_is_deployed_once_a_killed_proxy_is_replaced(serve, monkeypatch):
    states = iter([{}, {"head": running.ProxyStatus.STARTING}, {"head": running.ProxyStatus.HEALTHY}])
    serve.status = lambda: SimpleNamespace(proxies=next(states, {}), applications={})
    serve.start.side_effect = exceptions.ActorDiedError()
    serve.run.side_effect = lambda *_, **__: pytest.fail("deployed early") if list(states) else None
    running.signal.pause.side_effect = KeyboardInterrupt
    monkeypatch.setattr(running, "PROXY_SECONDS", 60)
    monkeypatch.setattr(running, "time", Mock(monotonic=lambda: 0))
    monkeypatch.setattr(running, "application", Mock())
    result = CliRunner().invoke(app, ["cluster", f"--port={free_port()}"])
    assert result.exit_code == 0
    assert "slow to start" in result.stderr and "Serving" in result.stderr


def test_a_proxy_that_never_starts_is_explained_and_serve_is_shut_down(serve):
    serve.start.side_effect = exceptions.ActorDiedError()
    assert last_words().startswith("formwork: a process of Ray Serve died or did not answer. The machine may")
    serve.run.assert_not_called()
    serve.shutdown.assert_called_once()


def test_a_ray_that_does_not_start_is_explained(serve, monkeypatch):
    monkeypatch.setattr(running, "connect", Mock(side_effect=Exception("The current node timed out.")))
    assert last_words() == "formwork: Ray did not start. The current node timed out."


def test_the_port_is_kept_for_the_proxy_and_then_left_to_it(serve, monkeypatch):
    from ray.serve._private.http_util import set_socket_reuse_port

    port = free_port()

    def connect(address):
        with pytest.raises(OSError, match="in use"):
            socket.create_server(("127.0.0.1", port))
        second = CliRunner().invoke(app, ["cluster", f"--port={port}"])
        assert f"can't listen on 127.0.0.1:{port}" in second.output
        return nullcontext()

    def start_proxy(**_):
        set_socket_reuse_port(proxy)
        proxy.bind(("127.0.0.1", port))
        proxy.listen()

    def deploy(*_, **__):
        # Were the port still shared, each connection would have an even chance to go astray.
        for _ in range(30):
            with socket.create_connection(("127.0.0.1", port)):
                proxy.accept()[0].close()

    serve.start.side_effect, serve.run.side_effect = start_proxy, deploy
    running.signal.pause.side_effect = KeyboardInterrupt
    monkeypatch.setattr(running, "connect", connect)
    monkeypatch.setattr(running, "application", Mock())
    with socket.socket() as proxy:
        proxy.settimeout(20)
        result = CliRunner().invoke(app, ["cluster", f"--port={port}"])
    assert result.exit_code == 0 and "Serving" in result.stderr, result.stderr
