"""From one document to its record: the requests, and what their replies and refusals come to."""

import asyncio
import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from formwork.server.batch.concurrency import answer_patiently
from formwork.server.body import Json
from formwork.server.clientside import CHAT, strict_format
from formwork.server.errors import ApiError
from formwork.server.extraction.clients import Client
from formwork.server.extraction.documents import Document
from formwork.server.extraction.examples import Examples
from formwork.server.extraction.merge import Reading, merge
from formwork.server.extraction.parts import Part
from formwork.server.extraction.records import DocumentError, ExtractionError, FieldEvidence, Record
from formwork.server.extraction.schema import RecordSchema

DEFAULT_INSTRUCTIONS = "Extract the information from the document. Answer in JSON."
MAX_TOKENS = 2048
"""The default limit of one reply."""
READ_AHEAD = 8
"""Records come in order, so this many times the running documents may wait behind a slow one."""
_CHARACTERS_PER_TOKEN = 8
"""More than any text has on average. A part with more for each token of the context is cut unasked."""
_OWN_FIELDS = {"messages", "response_format", "evidence", "n", "stream", "tools", "on_length"}


@dataclass(frozen=True)
class Task:
    """What is asked of the model for every document."""

    schema: RecordSchema
    instructions: str | None = None
    examples: Examples | None = None
    quote: bool = False
    fields: Json = field(default_factory=dict)
    """More fields of a chat request."""

    def __post_init__(self) -> None:
        if taken := _OWN_FIELDS & self.fields.keys():
            raise ExtractionError(f"`{min(taken)}` can't be set in an extraction")

    def digest(self) -> bytes:
        """A hash of all that decides a record, but for the token limit, which a finished reply kept."""
        fields = {name: value for name, value in self.fields.items() if name != "max_tokens"}
        examples = self.examples and (self.examples.shots, [vars(each) for each in self.examples.all])
        described = [self.schema.definition, self.instructions, examples, self.quote, fields]
        return hashlib.sha256(json.dumps(described).encode()).digest()


class Extractor:
    def __init__(self, task: Task, client: Client, concurrency: int) -> None:
        self._task = task
        self._client = client
        self._open_documents = asyncio.Semaphore(concurrency)
        self._requests = asyncio.Semaphore(concurrency)

    async def record(self, document: Document) -> Record:
        """Raises `ExtractionError` for a fault that every document would meet."""
        async with self._open_documents:
            try:
                return await self._record(document)
            except DocumentError as error:
                return Record(id=document.id, error=str(error))

    async def _record(self, document: Document) -> Record:
        content = await asyncio.to_thread(document.read) if document.path else document.read()
        readings = await self._read(Part(content.text)) if content.text.strip() else []
        warning = None
        if content.images:
            try:
                readings += await self._read(Part(images=tuple(content.images)))
            except DocumentError as error:
                if not readings:
                    raise
                warning = f"The value is from the text alone, without {len(content.images)} image(s): {error}"
        value, evidence = merge(readings, self._task.schema.validator)
        if objection := self._task.schema.objection(value):
            raise DocumentError(f"The record is not valid: {objection}")
        return Record(id=document.id, value=value, evidence=evidence, error=warning)

    async def _read(self, part: Part) -> list[Reading]:
        """One reading, or several if the part proves too long."""
        if len(part.text) > self._client.context * _CHARACTERS_PER_TOKEN and part.halves():
            return await self._read_all(part.halves())
        try:
            async with self._requests:
                body = self._body(part)
                reply = await answer_patiently(self._client.answer, CHAT, body)
        except ApiError as refusal:
            if _is_too_long(refusal) and part.halves():
                return await self._read_all(part.halves())
            raise _failure(refusal) from None
        (choice,) = reply["choices"]
        if choice["finish_reason"] == "stop":
            return [_reading(part, choice)]
        written = reply["usage"]["completion_tokens"]
        context_was_full = reply["usage"]["total_tokens"] >= self._client.context
        # A short text that fills the limit has sent the model in circles, and so would its halves.
        may_hold_more = len(part.text) > 2 * written or part.images
        if (context_was_full or may_hold_more) and part.halves():
            return await self._read_all(part.halves())
        remedy = "Use a longer context" if context_was_full else "Raise max_tokens"
        raise DocumentError(
            f"The reply was cut off at {written} tokens. {remedy}, or bound the schema's lists."
        )

    async def _read_all(self, parts: Iterable[Part]) -> list[Reading]:
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._read(part)) for part in parts]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [reading for task in tasks for reading in task.result()]

    def _body(self, part: Part) -> Json:
        """What all documents share comes first, so that the prefix cache holds it."""
        task = self._task
        messages: list[Json] = [{"role": "system", "content": task.instructions or DEFAULT_INSTRUCTIONS}]
        # At 3 or 4 characters a token, examples take up to a third of the context.
        for example in task.examples.shown_for(part.text, self._client.context) if task.examples else ():
            messages.append({"role": "user", "content": example.text})
            messages.append({"role": "assistant", "content": example.answer})
        images = [{"type": "image_url", "image_url": {"url": url}} for url in part.images]
        messages.append({"role": "user", "content": images or part.text})
        # An image has no text to quote.
        schema = _without_quotes(task.schema.definition) if images else task.schema.definition
        body = {"temperature": 0, "max_tokens": MAX_TOKENS} | task.fields
        if task.quote and not images:
            body["structured_outputs"] = {**task.fields.get("structured_outputs", {}), "quote": True}
        response_format = strict_format("record", schema)
        return body | {"messages": messages, "response_format": response_format, "evidence": True}


def _reading(part: Part, choice: Json) -> Reading:
    if "evidence" not in choice:
        raise ExtractionError("the server gives no `evidence`: it must be a recent Formwork")
    evidence = []
    for item in choice["evidence"]:
        if span := item["span"]:
            start, end = span["start"], span["end"]
            span = {"start": part.start + start, "end": part.start + end, "text": part.text[start:end]}
        evidence.append(FieldEvidence.model_validate(item | {"span": span}))
    return Reading(part, json.loads(choice["message"]["content"]), evidence)


def _is_too_long(refusal: ApiError) -> bool:
    return refusal.code == "context_length_exceeded" or refusal.status == 413


def _failure(refusal: ApiError) -> Exception:
    """A refusal of anything but the document would be the same for all of them."""
    about_document = (refusal.param or "").startswith("messages") or refusal.status in (413, 422, 500)
    return DocumentError(str(refusal)) if about_document else ExtractionError(str(refusal))


def _without_quotes(schema: Any) -> Any:
    if isinstance(schema, dict):
        return {
            key: _without_quotes(value)
            for key, value in schema.items()
            if not (key == "x-quote" and value is True)
        }
    return [_without_quotes(item) for item in schema] if isinstance(schema, list) else schema
