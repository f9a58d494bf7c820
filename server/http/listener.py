"""The listening socket, and the server's life from its first request to a clean exit."""

import json
import os
import signal
import socket
import sys
from contextlib import closing
from types import FrameType
from typing import TYPE_CHECKING

import uvicorn

from formwork.server.http.app import create_app
from formwork.server.observability.logs import logger
from formwork.server.settings import ENV_PREFIX, Settings

if TYPE_CHECKING:
    from formwork.engine.front import EngineFront

_KEY_VARIABLE = f"{ENV_PREFIX}API_KEY"
_FLUSH_SECONDS = 2
"""The seconds that slow clients get to read their last bytes at shutdown, after the engine has drained."""
_KEEP_ALIVE_SECONDS = 75
"""How long an idle connection stays open: longer than clients and load balancers keep theirs."""
_EXAMPLE = {
    "messages": [{"role": "user", "content": "Name the capital of France as JSON."}],
    "response_format": {
        "type": "json_schema",
        "json_schema": {
            "name": "answer",
            "strict": True,
            "schema": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
        },
    },
    "temperature": 0,
}


def bind(host: str, port: int) -> socket.socket:
    """Binds the server's address, or exits with the reason. Connections wait until the model is loaded."""
    try:
        return _bind(host, port)
    except OSError as error:
        sys.exit(f"formwork: can't listen on {host}:{port}: {error.strerror}. Try --host or --port.")


def _bind(host: str, port: int) -> socket.socket:
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    listener = socket.socket(family, kind, protocol)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(address)
        # Until a socket listens, SO_REUSEADDR lets a second server bind the same port.
        listener.listen()
    except OSError:
        listener.close()
        raise
    return listener


def local_url(host: str, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def ready_message(url: str, settings: Settings) -> str:
    key = f' -H "Authorization: Bearer ${_KEY_VARIABLE}"' if settings.api_key else ""
    headers = f"-H 'Content-Type: application/json'{key}"
    emptied = not settings.api_key and os.environ.get(_KEY_VARIABLE) == ""
    warning = f"Warning: {_KEY_VARIABLE} is empty, so no key is asked of any client.\n" if emptied else ""
    return (
        f"{warning}Serving {settings.name} at {url} (the playground is at {url}/). Try:\n\n"
        f"curl {url}/v1/chat/completions {headers} -d '{json.dumps(_EXAMPLE)}'\n"
    )


class Server(uvicorn.Server):
    """Runs the engine for as long as it serves, and drains it before it stops listening."""

    def __init__(self, engine: "EngineFront", settings: Settings) -> None:
        self._app = create_app(engine, settings)
        config = uvicorn.Config(
            self._app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_FLUSH_SECONDS,
        )
        super().__init__(config)
        self._engine = engine
        self._settings = settings

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        async with self._engine:
            with closing(self._app.state.service):
                await super().serve(sockets)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        url = local_url(*self.servers[0].sockets[0].getsockname()[:2])
        print(ready_message(url, self._settings), file=sys.stderr, flush=True)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("draining", extra={"fields": {"deadline_seconds": self._settings.shutdown_seconds}})
        await self._engine.drain(self._settings.shutdown_seconds)
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Exit with status 0 once drained, where uvicorn would raise the signal again. Ctrl-C twice kills."""
        self.should_exit = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)
