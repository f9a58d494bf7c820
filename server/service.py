"""The API without HTTP: a route's path and a body in, a reply out. It raises only `ApiError`."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from formwork.engine.events import Finish
from formwork.engine.request import Request
from formwork.server.api.anthropic.translator import MessagesTranslator
from formwork.server.api.decisions.answers import Decision
from formwork.server.api.decisions.body import DecisionBody
from formwork.server.api.openai.chat import ChatTranslator
from formwork.server.api.openai.completions import CompletionTranslator
from formwork.server.api.openai.responses.translator import ResponseTranslator
from formwork.server.api.store import Store
from formwork.server.api.translator import Context, Translator
from formwork.server.api.utilities import CheckBody, DetokenizeBody, TokenizeBody
from formwork.server.body import Json, read_body
from formwork.server.errors import FAILURE_CODES, ApiError, as_api_error, unsupported
from formwork.server.generation import Generation
from formwork.server.media import attach_images
from formwork.server.media.files import FileReader, size_of
from formwork.server.observability.metrics import Metrics
from formwork.server.offload import WorkerThread
from formwork.server.prompts.prompter import Prompter
from formwork.server.submission import Submission
from formwork.server.tenants import end_user, for_tenant
from formwork.server.tuned.adapter import load_tuned

if TYPE_CHECKING:
    from formwork.engine.front import EngineFront

Result = TypeVar("Result")

CHAT = "/v1/chat/completions"
TRANSLATORS: dict[str, type[Translator]] = {
    CHAT: ChatTranslator,
    "/v1/completions": CompletionTranslator,
    "/v1/responses": ResponseTranslator,
    "/v1/messages": MessagesTranslator,
}


class Service:
    """Answers the API's requests. The caller holds `async with engine` on the same event loop."""

    def __init__(self, engine: "EngineFront", name: str, instance: str = "", thinking: str = "auto") -> None:
        """Creates the API service. `thinking` is auto, on or off: the default for requests."""
        self.engine = engine
        self.metrics = Metrics(engine, FAILURE_CODES)
        prompter = Prompter(engine.tokenizer, engine.max_length)
        thinks, tuned = {"on": True, "off": False}.get(thinking), load_tuned(engine.options)
        self.context = Context(name, engine, prompter, Store(instance), thinks, tuned)
        self._large = WorkerThread("large requests")
        self._checks = WorkerThread("grammar checks")
        self._files = FileReader(vision=engine.vision is not None)
        self._heads = WorkerThread("choices")
        self._started = int(time.time())

    def close(self) -> None:
        """End the service's threads and processes. The engine is the caller's to close."""
        self._large.close()
        self._checks.close()
        self._files.close()
        self._heads.close()

    async def answer(self, path: str, body: bytes) -> Json:
        """Runs a request to a generating route, and returns its unstreamed reply."""
        async with self.generation(path, body) as generation:
            return await generation.whole()

    @asynccontextmanager
    async def generation(self, path: str, body: bytes, tenant: str = "") -> AsyncIterator[Generation]:
        """Submits an API request to the engine for a `with` block. Leaving it, or cancelling, aborts it."""
        arrived = time.perf_counter()
        with self._failures() as field_names:
            translator, requests = await self._translate(path, body, field_names, tenant)
            with closing(Submission(self.engine, requests)) as submission:
                await submission.start()
                translator.submitted = requests
                yield Generation(translator, requests, submission, self.metrics, arrived)

    async def prompt_tokens(self, path: str, body: bytes, tenant: str = "") -> list[int]:
        """Returns the tokens of the prompt that a request would run, whether or not it fits the context."""
        with self._failures() as field_names:
            _, requests = await self._translate(path, body, field_names, tenant)
            return requests[0].prompt

    async def decide(self, raw: bytes, tenant: str = "") -> Json:
        arrived = time.perf_counter()
        with self._failures() as field_names:
            field_names["prompt"] = "state"
            if raw.startswith(b"--"):
                raise unsupported("assets", "The body is multipart, and decisions take only JSON with text.")
            body = await self._read(raw, partial(read_body, DecisionBody))
            with self._large.admit():
                decision = await self._large.run(partial(Decision, body, self.context))
            requests = (for_tenant(request, tenant) for request in decision.requests())
            with closing(Submission(self.engine, requests, first_alone=True)) as submission:
                await submission.start()
                reply = decision.reply([event async for event in submission if isinstance(event, Finish)])
        self.metrics.count_success("stop", time.perf_counter() - arrived)
        return reply

    async def check(self, raw: bytes) -> Json:
        with self._failures() as field_names, self._checks.admit():
            body = await self._read(raw, partial(read_body, CheckBody))
            subject = partial(body.subject, self.context.prompter)
            field_names["constraint"], constraint = await self._large.run_if_large(len(raw), subject)
            started = time.perf_counter()
            grammar = await self.engine.compiler.compile(constraint)
            compile_ms = round((time.perf_counter() - started) * 1000, 2)
            # One text at a time, so that requests take turns, and one whose client left ends early.
            verdicts = [
                await self._checks.run(partial(grammar.check, text, body.source)) for text in body.texts
            ]
        return {
            "results": [{"accepted": verdict.accepted, "offset": verdict.offset} for verdict in verdicts],
            "checked_on_close": list(grammar.checked_on_close),
            "compile_ms": compile_ms,
        }

    async def tokenize(self, raw: bytes, tenant: str = "") -> Json:
        with self._failures() as field_names:
            body = await self._read(raw, partial(read_body, TokenizeBody))
            if body.messages is None:
                tokens = await self._large.run_if_large(len(raw), partial(body.encode, self.engine))
            else:
                tokens = (await self._translate(CHAT, raw, field_names, tenant))[1][0].prompt
            return await self._large.run_if_large(len(tokens), partial(body.reply, tokens, self.engine))

    async def detokenize(self, raw: bytes) -> Json:
        with self._failures():
            return await self._read(raw, lambda raw: read_body(DetokenizeBody, raw).reply(self.engine))

    def model_card(self, model: str = "") -> Json:
        """Describes the model or adapter that would serve a request for `model`."""
        card = {
            "id": self.context.served_as(model),
            "object": "model",
            "created": self._started,
            "owned_by": "formwork",
            "max_model_len": self.engine.max_length,
            "vision": self.engine.vision is not None,
            "fingerprint": self.engine.fingerprint,
        }
        return card if self.context.adapter(model) is None else card | {"parent": self.context.model_name}

    def model_cards(self) -> list[Json]:
        return [self.model_card(name) for name in ("", *self.engine.options.adapters)]

    async def _read(self, raw: bytes, read: Callable[[bytes], Result]) -> Result:
        return await self._large.run_if_large(len(raw), partial(read, raw))

    async def _translate(
        self, path: str, raw: bytes, field_names: dict[str, str], tenant: str
    ) -> tuple[Translator, list[Request]]:
        if (kind := TRANSLATORS.get(path)) is None:
            raise ApiError(
                f"The route must be one of {', '.join(TRANSLATORS)}.", status=404, code="not_found"
            )
        context = replace(self.context, store=self.context.store.of(tenant))
        translator = await self._read(raw, lambda raw: kind(read_body(kind.BODY, raw), context))
        field_names.update(translator.field_names())
        size = len(raw) + translator.recalled_bytes
        if files := await self._large.run_if_large(size, translator.files):
            owner = tenant, translator.body.cache_salt, end_user(vars(translator.body))
            translator.readings = await self._files.read(files, owner, field_names["prompt"])
            size += sum(map(size_of, translator.readings.values()))
        requests = await self._large.run_if_large(size, translator.requests)
        requests = [for_tenant(request, tenant) for request in requests]
        if (task := translator.tuned) and task.adapter.classifier:
            requests = [await self._heads.run(partial(task.chosen_by_head, requests[0]))]
        if urls := translator.image_urls:
            requests = [await attach_images(self.engine.vision, requests[0], urls, field_names["prompt"])]
        return translator, requests

    @contextmanager
    def _failures(self) -> Iterator[dict[str, str]]:
        """Counts the exceptions of a `with` block in the metrics, and raises them as `ApiError`.

        The block fills the yielded dict with the body's names for the engine's fields.
        """
        field_names: dict[str, str] = {}
        try:
            yield field_names
        except asyncio.CancelledError:
            self.metrics.count_failure("client_left")
            raise
        except Exception as error:
            failure = as_api_error(error, field_names, self.engine.max_length)
            self.metrics.count_failure(failure.code)
            raise failure from None
