"""The API without HTTP: a route's path and a body in, a reply out. It raises only `ApiError`."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING

from formwork.server.api.openai.chat import ChatTranslator
from formwork.server.api.openai.completions import CompletionTranslator
from formwork.server.api.openai.responses.translator import ResponseTranslator
from formwork.server.api.store import Store
from formwork.server.api.translator import Context, Translator
from formwork.server.api.utilities import CheckBody, DetokenizeBody, TokenizeBody
from formwork.server.body import Json, read_body
from formwork.server.errors import FAILURE_CODES, ApiError, as_api_error
from formwork.server.generation import Generation
from formwork.server.observability.metrics import Metrics
from formwork.server.offload import WorkerThread
from formwork.server.prompts.prompter import Prompter

if TYPE_CHECKING:
    from formwork.engine.engine import Engine

TRANSLATORS: dict[str, type[Translator]] = {
    "/v1/chat/completions": ChatTranslator,
    "/v1/completions": CompletionTranslator,
    "/v1/responses": ResponseTranslator,
}


class Service:
    """The caller holds `async with engine` on the same event loop."""

    def __init__(self, engine: "Engine", name: str, instance: str = "") -> None:
        self.engine = engine
        self.metrics = Metrics(engine, FAILURE_CODES)
        prompter = Prompter(engine.tokenizer, engine.max_length)
        self._context = Context(name, prompter, engine.vocabulary, Store(instance))
        self._large = WorkerThread("large requests")
        self._checks = WorkerThread("grammar checks")
        self._started = int(time.time())

    def close(self) -> None:
        """End the service's threads. The engine is the caller's to close."""
        self._large.close()
        self._checks.close()

    async def answer(self, path: str, body: bytes) -> Json:
        """The unstreamed reply of a generating route."""
        async with self.generation(path, body) as generation:
            return await generation.whole()

    @asynccontextmanager
    async def generation(self, path: str, body: bytes) -> AsyncIterator[Generation]:
        """Admit a request. Leaving the block, or being cancelled at any stage, drops it from the engine."""
        arrived = time.perf_counter()
        size = len(body)
        with self._failures() as spellings:
            translator = await self._large.run_if_large(size, partial(self._translator, path, body))
            spellings.update(translator.spellings())
            request = await self._large.run_if_large(size + translator.recalled_bytes, translator.request)
            with closing(await self.engine.submit(request)) as events:
                yield Generation(translator, request, events, self.metrics, arrived)

    async def check(self, raw: bytes) -> Json:
        with self._failures() as spellings, self._checks.admit():
            body = await self._large.run_if_large(len(raw), partial(read_body, CheckBody, raw))
            spellings["constraint"], constraint = await self._large.run_if_large(len(raw), body.subject)
            started = time.perf_counter()
            grammar = await self.engine.compiler.compile(constraint)
            compile_ms = round((time.perf_counter() - started) * 1000, 2)
            # One text at a time, so that requests take turns, and one whose client left ends early.
            verdicts = [await self._checks.run(partial(grammar.check, text)) for text in body.texts]
        return {
            "results": [{"accepted": verdict.accepted, "offset": verdict.offset} for verdict in verdicts],
            "checked_on_close": list(grammar.checked_on_close),
            "compile_ms": compile_ms,
        }

    async def tokenize(self, raw: bytes) -> Json:
        with self._failures():
            engine = self.engine
            return await self._large.run_if_large(
                len(raw), lambda: read_body(TokenizeBody, raw).reply(engine)
            )

    async def detokenize(self, raw: bytes) -> Json:
        with self._failures():
            engine = self.engine
            return await self._large.run_if_large(
                len(raw), lambda: read_body(DetokenizeBody, raw).reply(engine)
            )

    def model_card(self) -> Json:
        return {
            "id": self._context.model_name,
            "object": "model",
            "created": self._started,
            "owned_by": "formwork",
            "max_model_len": self.engine.max_length,
        }

    def _translator(self, path: str, body: bytes) -> Translator:
        if path not in TRANSLATORS:
            raise ApiError(
                f"The route must be one of {', '.join(TRANSLATORS)}.", status=404, code="not_found"
            )
        return TRANSLATORS[path](read_body(TRANSLATORS[path].BODY, body), self._context)

    @contextmanager
    def _failures(self) -> Iterator[dict[str, str]]:
        """Count and translate what goes wrong, under the spellings that the block has found so far."""
        spellings: dict[str, str] = {}
        try:
            yield spellings
        except asyncio.CancelledError:
            self.metrics.count_failure("client_left")
            raise
        except Exception as error:
            failure = as_api_error(error, spellings)
            self.metrics.count_failure(failure.code)
            raise failure from None
