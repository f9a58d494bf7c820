"""What `LLM` and `AsyncLLM` share: starting each kind of work. They differ only in how they wait for it."""

import asyncio
import json
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python
from tqdm import tqdm

from formwork.server.batch.concurrency import answer_patiently, in_order
from formwork.server.body import Json
from formwork.server.class_schemas import schema_of
from formwork.server.clientside import CHAT, strict_format
from formwork.server.extraction.clients import Client
from formwork.server.extraction.documents import Document, InputColumns
from formwork.server.extraction.examples import Examples
from formwork.server.extraction.extractor import READ_AHEAD, Extractor, Task, task_schema
from formwork.server.extraction.records import Record
from formwork.server.extraction.schema import SchemaSource
from formwork.server.library.completions import ChatCompletion, ChatCompletionChunk, read_completion
from formwork.server.library.inputs import AnyPath, ExampleRows, Inputs, documents_of, examples_of
from formwork.server.library.session import Session
from formwork.server.manifest import require_manifest
from formwork.server.settings import TUNED, EngineSettings

Messages = str | Sequence[Mapping[str, Any] | BaseModel]
"""A conversation in Chat's shape, or the text of one user message."""

_QUIET_SECONDS = 2
"""How many seconds a batch or an extraction runs before its progress bar is shown."""


class BaseLLM:
    def __init__(self, model: AnyPath | None = None, *, tuned: AnyPath | None = None, **flags: Any) -> None:
        if unknown := flags.keys() - EngineSettings.model_fields.keys():
            known = ", ".join(sorted(["tuned", *EngineSettings.model_fields]))
            raise TypeError(f"{min(unknown)!r} is not an option. The options are {known}.")
        settings = EngineSettings(**flags if model is None else flags | {"model": model})
        self._tuned = None if tuned is None else Path(tuned).resolve()
        self._defaults: Json = {"model": TUNED} if self._tuned else {}
        self._session = Session(settings.with_tuned(self._tuned) if self._tuned else settings)
        self._sessions = {self._tuned: self._session}
        """The running engines, by the tuned folder that each serves. None is the key of the one without."""
        # Not `close`, since the garbage collector may run on a thread that it would wait for.
        weakref.finalize(self, _each, Session.stop, self._sessions)

    def _close(self) -> None:
        _each(Session.close, self._sessions)

    def _prepare_extraction(
        self,
        schema: SchemaSource | None,
        tuned: AnyPath | None,
        instructions: str | None,
        examples: ExampleRows | None,
        shots: int | None,
        quote: bool,
        columns: InputColumns,
        locale: str | None,
        password: str | None,
        fields: Json,
    ) -> tuple[Session, Task]:
        """Reads an extraction's schema and examples, and loads a tuned folder's base model."""
        folder = self._tuned if tuned is None else Path(tuned).resolve()
        manifest = require_manifest(folder) if folder else None
        record_schema = task_schema(schema, manifest, instructions, examples is not None)
        rows = None if examples is None else examples_of(examples, record_schema, columns, locale, password)
        shown = None if rows is None else Examples(rows, record_schema, shots)
        settings = self._session.settings
        if folder and folder not in self._sessions:
            self._sessions[folder] = Session(
                EngineSettings(**settings.model_dump(include={"device"})).with_tuned(folder)
            )
        defaults = (
            {"model": TUNED} if folder else {"enable_thinking": True} if settings.thinking == "on" else {}
        )
        task = Task(record_schema, instructions, shown, quote, defaults | fields, password, locale)
        (session := self._sessions[folder]).start()
        return session, task

    def _start_chat(self, messages: Messages, response_format: Any, fields: Json) -> Future[ChatCompletion]:
        return self._session.submit(
            self._chat(_body(messages, response_format, self._defaults | fields), response_format)
        )

    def _start_batch(
        self, conversations: Iterable[Messages], response_format: Any, fields: Json, progress: bool
    ) -> Generator[Future[ChatCompletion], None, None]:
        if isinstance(conversations, str):
            raise TypeError("chat_batch takes a list of conversations. For one, use chat.")
        running = asyncio.Semaphore(self._session.max_running)
        shared = _body([], response_format, self._defaults | fields)

        async def chat(index: int, messages: Messages) -> ChatCompletion:
            async with running:
                try:
                    return await self._chat(shared | {"messages": _plain(messages)}, response_format)
                except Exception as error:
                    error.add_note(f"This was the conversation at index {index}.")
                    raise

        futures = (self._session.submit(chat(*each)) for each in enumerate(conversations))
        return self._in_order(futures, conversations, progress)

    def _start_stream(
        self, messages: Messages, response_format: Any, fields: Json, put: Callable[[Any], object]
    ) -> Future[None]:
        """Starts a streamed chat request.

        The callback `put` gets each chunk, on the engine's thread, and None at the end.
        """
        body = json.dumps(
            _body(messages, response_format, self._defaults | fields) | {"stream": True}
        ).encode()
        stream = self._session.stream(CHAT, body, lambda event: put(ChatCompletionChunk(**event)))
        future = self._session.submit(stream)
        future.add_done_callback(lambda _: put(None))
        return future

    def _start_extraction(
        self, session: Session, task: Task, inputs: Inputs, columns: InputColumns, progress: bool
    ) -> Generator[Future[Record], None, None]:
        extractor = Extractor(
            task, Client(session.answer, session.context, session.vision), session.max_running
        )

        async def record(document: Document) -> Record:
            found = await extractor.record(document)
            if found.value is not None:
                found.value = task.schema.instance(found.value)
            return found

        futures = (session.submit(record(document)) for document in documents_of(inputs, columns))
        with closing(extractor):
            yield from self._in_order(futures, inputs, progress)

    async def _chat(self, body: Json, response_format: Any) -> ChatCompletion:
        return read_completion(await answer_patiently(self._session.answer, CHAT, body), response_format)

    def _in_order(
        self, futures: Iterator[Future], source: Any, progress: bool
    ) -> Generator[Future, None, None]:
        total = len(source) if isinstance(source, Sized) and not isinstance(source, str) else None
        with (
            tqdm(total=total, delay=_QUIET_SECONDS, disable=not progress, mininterval=1) as bar,
            closing(in_order(futures, READ_AHEAD * self._session.max_running)) as ordered,
        ):
            for future in ordered:
                yield future
                bar.update()


def _each(act: Callable[[Session], None], sessions: dict[Path | None, Session]) -> None:
    for session in sessions.values():
        act(session)


def _body(messages: Messages, response_format: Any, fields: Json) -> Json:
    if fields.get("stream"):
        raise TypeError("For chunks, call stream() in place of passing stream=True.")
    if isinstance(response_format, type):
        if not issubclass(response_format, BaseModel):
            raise TypeError(f"response_format must be a dict or a Pydantic class, not {response_format}.")
        response_format = strict_format(response_format.__name__, schema_of(response_format))
    return to_jsonable_python(fields) | {"messages": _plain(messages), "response_format": response_format}


def _plain(messages: Messages) -> Any:
    return (
        [{"role": "user", "content": messages}] if isinstance(messages, str) else to_jsonable_python(messages)
    )
