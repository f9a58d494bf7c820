"""The two clients that extraction can use: for an engine in this process, and for a server."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import httpx

from formwork.server.batch.concurrency import Answer
from formwork.server.clientside import authorization, http_client, server_root
from formwork.server.errors import ApiError
from formwork.server.extraction.records import ExtractionError
from formwork.server.settings import EngineSettings

if TYPE_CHECKING:
    from formwork.engine.front import EngineFront

_RETRY_SECONDS = (0.5, 2, 5, 10, 20)
"""The seconds to wait before each retry when a server stops answering, as while it restarts."""
_TIMEOUT_SECONDS = 3600


@dataclass(frozen=True)
class Client:
    answer: Answer
    context: int
    """The model's context length: the most tokens of a prompt and its reply."""
    vision: bool = False
    """Whether the model takes images."""
    max_running: int | None = None
    """How many requests the engine runs at once, if it is in this process."""


@asynccontextmanager
async def local_client(engine: "EngineFront", settings: EngineSettings) -> AsyncIterator[Client]:
    from formwork.server.service import Service

    with closing(Service(engine, settings.name, thinking=settings.thinking)) as service:
        async with engine:
            yield Client(
                service.answer, engine.max_length, engine.vision is not None, engine.options.max_running
            )


class Server:
    """A client of a running Formwork server. Building one asks the server which model it has."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self._url, self._api_key = server_root(url), api_key
        try:
            response = httpx.get(f"{self._url}/v1/models", headers=authorization(api_key), trust_env=False)
            card = _reply_of(response)["data"][0]
            self.model: str = card["id"]
            self.context: int = card["max_model_len"]
            self._vision: bool = card.get("vision", False)
            self.fingerprint: str | None = card.get("fingerprint")
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, ApiError) as error:
            raise ExtractionError(f"can't use {self._url}: {str(error) or type(error).__name__}") from None
        except (LookupError, TypeError):
            raise ExtractionError(f"{self._url} is not a Formwork server") from None

    @asynccontextmanager
    async def client(self) -> AsyncIterator[Client]:
        async with http_client(self._url, self._api_key, _TIMEOUT_SECONDS) as http:

            async def answer(route: str, body: bytes) -> dict[str, Any]:
                for seconds in (0, *_RETRY_SECONDS):
                    await asyncio.sleep(seconds)
                    try:
                        response = await http.post(route, content=body)
                    except httpx.HTTPError as error:
                        reason = str(error) or type(error).__name__
                        continue
                    if response.status_code not in (502, 503, 504):
                        return _reply_of(response)
                    reason = f"HTTP {response.status_code}"
                raise ExtractionError(f"{self._url} has stopped answering: {reason}")

            yield Client(answer, self.context, self._vision)


def _reply_of(response: httpx.Response) -> dict[str, Any]:
    """Returns an HTTP response's JSON, or raises the `ApiError` that the server reported."""
    status = response.status_code
    try:
        if response.is_success:
            return response.json()
        error = response.json()["error"]
        raise ApiError(error["message"], error["param"], status=status, code=error["code"])
    except (ValueError, LookupError, TypeError):
        raise ApiError(f"HTTP {status}, and not in the API's format.", status=status) from None
