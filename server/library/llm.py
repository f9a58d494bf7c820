"""`LLM`, the blocking Python API."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from queue import SimpleQueue
from typing import Any, Literal, Self, overload

from formwork.server.body import Json
from formwork.server.extraction.records import Record
from formwork.server.library.base import BaseLLM, Messages
from formwork.server.library.completions import ChatCompletion, ChatCompletionChunk, Parsed
from formwork.server.library.inputs import AnyPath, ExampleRows, Inputs, input_columns


class LLM(BaseLLM):
    """A model in this process. Any thread may call it, also one in which an event loop is running."""

    def __init__(self, model: AnyPath | None = None, *, tuned: AnyPath | None = None, **flags: Any) -> None:
        """Loads the model, or raises `ModelRefused`. `flags` are those of `formwork serve` for a model.

        `tuned` is a folder from `formwork tune`, whose adapter then answers every request.
        """
        super().__init__(model, tuned=tuned, **flags)
        self._session.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the model's memory, threads and processes."""
        self._close()

    def chat(
        self, messages: Messages, *, response_format: type[Parsed] | Json | None = None, **fields: Any
    ) -> ChatCompletion[Parsed]:
        """Returns the reply of /v1/chat/completions to these fields.

        Raises `ApiError` where that gives an error.

        If `response_format` is a Pydantic class, `message.parsed` is an instance, or `ParseError` is raised.
        """
        future = self._start_chat(messages, response_format, fields)
        try:
            return future.result()
        finally:
            future.cancel()

    @overload
    def chat_batch(
        self,
        conversations: Iterable[Messages],
        *,
        response_format: type[Parsed] | Json | None = None,
        return_exceptions: Literal[False] = False,
        progress: bool = True,
        **fields: Any,
    ) -> list[ChatCompletion[Parsed]]: ...

    @overload
    def chat_batch(
        self,
        conversations: Iterable[Messages],
        *,
        response_format: type[Parsed] | Json | None = None,
        return_exceptions: bool,
        progress: bool = True,
        **fields: Any,
    ) -> list[ChatCompletion[Parsed] | BaseException]: ...

    def chat_batch(
        self,
        conversations: Iterable[Messages],
        *,
        response_format: Any = None,
        return_exceptions: bool = False,
        progress: bool = True,
        **fields: Any,
    ) -> list[Any]:
        """Returns the replies to many conversations in order, which the engine runs as a batch.

        The first failure is raised and ends the rest. With `return_exceptions`, it takes its reply's place.
        """
        with closing(self._start_batch(conversations, response_format, fields, progress)) as futures:
            return [(return_exceptions and future.exception()) or future.result() for future in futures]

    def stream(
        self, messages: Messages, *, response_format: type[Parsed] | Json | None = None, **fields: Any
    ) -> Generator[ChatCompletionChunk, None, None]:
        """The chunks of `chat`'s reply. Closing or dropping the generator ends the request."""
        chunks: SimpleQueue[ChatCompletionChunk | None] = SimpleQueue()
        future = self._start_stream(messages, response_format, fields, chunks.put)
        try:
            while chunk := chunks.get():
                yield chunk
            future.result()
        finally:
            future.cancel()

    def extract(
        self,
        inputs: Inputs,
        schema: type[Parsed] | Json | AnyPath | None = None,
        instructions: str | None = None,
        examples: ExampleRows | None = None,
        quote: bool = False,
        *,
        tuned: AnyPath | None = None,
        shots: int | None = None,
        column: str | Sequence[str] = "text",
        id_column: str | None = None,
        keep: str | Sequence[str] = (),
        locale: str | None = None,
        password: str | None = None,
        progress: bool = True,
        **fields: Any,
    ) -> Generator[Record[Parsed], None, None]:
        """A record for each document, lazily and in order. One that fails has `error`, and the rest go on.

        `inputs` is a file, a folder or a glob, or an iterable of texts, `Path`s and `{"id", "text"}` rows.
        `examples` is a file, or `{"text", "expected"}` rows. `fields` go into each chat request.
        """
        columns = input_columns(column, id_column, keep)
        session, task = self._prepare_extraction(
            schema, tuned, instructions, examples, shots, quote, columns, locale, password, fields
        )
        with closing(self._start_extraction(session, task, inputs, columns, progress)) as futures:
            for future in futures:
                yield future.result()
