"""`AsyncLLM`, the Python API for asyncio."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import closing, suppress
from typing import Any, Literal, Self, overload

from formwork.server.body import Json
from formwork.server.extraction.records import Record
from formwork.server.library.base import BaseLLM, Messages
from formwork.server.library.completions import ChatCompletion, ChatCompletionChunk, Parsed
from formwork.server.library.inputs import AnyPath, ExampleRows, Inputs, input_columns


class AsyncLLM(BaseLLM):
    """A model in this process, with `LLM`'s methods as coroutines.

    It loads on `async with` or the first call.
    """

    async def __aenter__(self) -> Self:
        await self._load()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Frees the model's memory, threads and processes."""
        await asyncio.to_thread(self._close)

    async def chat(
        self, messages: Messages, *, response_format: type[Parsed] | Json | None = None, **fields: Any
    ) -> ChatCompletion[Parsed]:
        """Returns the reply to a conversation, as `LLM.chat` does. Cancelling it ends the request."""
        await self._load()
        return await asyncio.wrap_future(self._start_chat(messages, response_format, fields))

    @overload
    async def chat_batch(
        self,
        conversations: Iterable[Messages],
        *,
        response_format: type[Parsed] | Json | None = None,
        return_exceptions: Literal[False] = False,
        progress: bool = True,
        **fields: Any,
    ) -> list[ChatCompletion[Parsed]]: ...

    @overload
    async def chat_batch(
        self,
        conversations: Iterable[Messages],
        *,
        response_format: type[Parsed] | Json | None = None,
        return_exceptions: bool,
        progress: bool = True,
        **fields: Any,
    ) -> list[ChatCompletion[Parsed] | BaseException]: ...

    async def chat_batch(
        self,
        conversations: Iterable[Messages],
        *,
        response_format: Any = None,
        return_exceptions: bool = False,
        progress: bool = True,
        **fields: Any,
    ) -> list[Any]:
        """Returns the replies to many conversations in order, as `LLM.chat_batch` does."""
        await self._load()
        replies: list[Any] = []
        with closing(self._start_batch(conversations, response_format, fields, progress)) as futures:
            for future in futures:
                try:
                    replies.append(await asyncio.wrap_future(future))
                except Exception as error:
                    if not return_exceptions:
                        raise
                    replies.append(error)
        return replies

    async def stream(
        self, messages: Messages, *, response_format: type[Parsed] | Json | None = None, **fields: Any
    ) -> AsyncGenerator[ChatCompletionChunk, None]:
        """Yields the chunks of a reply for `async for`, as `LLM.stream` does."""
        await self._load()
        loop = asyncio.get_running_loop()
        chunks: asyncio.Queue[ChatCompletionChunk | None] = asyncio.Queue()

        def put(chunk: ChatCompletionChunk | None) -> None:
            # The caller's loop may have ended in mid-reply.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(chunks.put_nowait, chunk)

        future = self._start_stream(messages, response_format, fields, put)
        try:
            while chunk := await chunks.get():
                yield chunk
            future.result()
        finally:
            future.cancel()

    async def extract(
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
    ) -> AsyncGenerator[Record[Parsed], None]:
        """Yields a record for each document for `async for`, as `LLM.extract` does."""
        columns = input_columns(column, id_column, keep)
        given = schema, tuned, instructions, examples, shots, quote, columns, locale, password, fields
        session, task = await asyncio.to_thread(self._prepare_extraction, *given)
        with closing(self._start_extraction(session, task, inputs, columns, progress)) as futures:
            for future in futures:
                yield await asyncio.wrap_future(future)

    async def _load(self) -> None:
        if not self._session.started:
            await asyncio.to_thread(self._session.start)
