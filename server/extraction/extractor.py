"""Extracts one document's record: makes the requests, and turns their replies and refusals into a result."""

import asyncio
import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from formwork.server.batch.concurrency import answer_patiently
from formwork.server.body import Json
from formwork.server.clientside import CHAT, strict_format
from formwork.server.documents.content import Content, DocumentError
from formwork.server.documents.options import ReadOptions
from formwork.server.documents.reader import Reader
from formwork.server.errors import ApiError
from formwork.server.extraction.cells import check_locale
from formwork.server.extraction.clients import Client
from formwork.server.extraction.documents import Document
from formwork.server.extraction.examples import Examples
from formwork.server.extraction.merge import Reading, has_unplaced_items, merge
from formwork.server.extraction.parts import Part
from formwork.server.extraction.records import ExtractionError, FieldEvidence, Passage, Record
from formwork.server.extraction.schema import RecordSchema, SchemaSource
from formwork.server.manifest import Manifest

DEFAULT_INSTRUCTIONS = "Extract the information from the document. Answer in JSON."
MAX_TOKENS = 2048
"""The default token limit of one extraction reply."""
READ_AHEAD = 8
"""How many documents may be held while an earlier one finishes, as a multiple of those that run at once."""
_CHARACTERS_PER_TOKEN = 8
"""Past this many characters for each token of the context, a document is split without being tried whole."""
_OWN_FIELDS = {"messages", "response_format", "evidence", "n", "stream", "tools", "on_length"}
_THINKING_FIELDS = {"enable_thinking", "reasoning_effort", "thinking_budget", "thinking_token_budget"}
_SHOWN_CHARACTERS = 80


@dataclass(frozen=True)
class Task:
    """An extraction's task: the schema, instructions and examples that every document is asked with."""

    schema: RecordSchema
    instructions: str | None = None
    examples: Examples | None = None
    quote: bool = False
    fields: Json = field(default_factory=dict)
    """Extra fields that go into each chat request of the extraction."""
    password: str | None = None
    locale: str | None = None

    def __post_init__(self) -> None:
        if taken := _OWN_FIELDS & self.fields.keys():
            raise ExtractionError(f"`{min(taken)}` can't be set in an extraction")
        check_locale(self.locale)

    def digest(self) -> bytes:
        """Hashes everything in an extraction's task that affects a record, except the token limit."""
        fields = {name: value for name, value in self.fields.items() if name != "max_tokens"}
        examples = self.examples and (self.examples.shots, [vars(each) for each in self.examples.all])
        described = [self.schema.definition, self.instructions, examples, self.quote, fields]
        described += [self.locale] if self.locale else []
        return hashlib.sha256(json.dumps(described).encode()).digest()


def task_schema(
    schema: SchemaSource | None, tuned: Manifest | None, instructions: str | None, has_examples: bool
) -> RecordSchema:
    """Returns an extraction's schema: the given one, or else the tuned folder's."""
    if tuned is None:
        if schema is None:
            raise ExtractionError("a schema is needed, or a tuned folder")
        return RecordSchema(schema)
    if has_examples or instructions not in (None, tuned.instructions):
        raise ExtractionError(
            "a tuned model reads no instructions or examples: leave them out, or tune it again"
        )
    return RecordSchema(tuned.record_schema if schema is None else schema)


class Extractor:
    """Extracts records from documents for one task.

    It has worker processes for reading files, until it is closed.
    """

    def __init__(self, task: Task, client: Client, concurrency: int) -> None:
        self._task = task
        self._client = client
        self._open_documents = asyncio.Semaphore(concurrency)
        self._requests = asyncio.Semaphore(concurrency)
        self._reader = Reader()

    def close(self) -> None:
        self._reader.close()

    async def record(self, document: Document) -> Record:
        """Extracts a document's record.

        Raises `ExtractionError` for a fault that every document would meet.
        """
        async with self._open_documents:
            try:
                return await self._record(document)
            except DocumentError as error:
                return Record(id=document.id, error=str(error), kept=document.kept)

    async def _record(self, document: Document) -> Record:
        content = await document.read(self._reader, ReadOptions(self._task.password, self._client.vision))
        missing = list(content.missing)
        reading = await self._read(Part(content.text)) if content.text.strip() else None
        if content.images:
            try:
                seen = await self._read(Part(images=tuple(content.images)))
                reading = merge(reading, seen, self._task.schema.validator) if reading else seen
            except DocumentError as error:
                if reading is None:
                    raise
                missing.append(
                    f"The value is from the text alone, without {len(content.images)} image(s): {error}"
                )
        assert reading is not None
        if objection := self._task.schema.objection(reading.value):
            raise DocumentError(f"The record is not valid: {objection}")
        for item in reading.evidence:
            if item.span:
                _place(item.span, content)
        fault = " ".join([*missing, *reading.losses]) or None
        return Record(
            id=document.id, value=reading.value, evidence=reading.evidence, error=fault, kept=document.kept
        )

    async def _read(self, part: Part) -> Reading:
        """Asks the model for one part of a document.

        A part that is too long is halved, and the results merged.
        """
        if len(part.text) > self._client.context * _CHARACTERS_PER_TOKEN and part.halves():
            return await self._read_halves(part)
        try:
            async with self._requests:
                body = self._body(part)
                reply = await answer_patiently(self._client.answer, CHAT, body)
        except ApiError as refusal:
            if _is_too_long(refusal) and part.halves():
                return await self._read_halves(part)
            raise _failure(refusal) from None
        (choice,) = reply["choices"]
        if choice["finish_reason"] == "stop":
            return _reading(part, choice)
        written = reply["usage"]["completion_tokens"]
        context_was_full = reply["usage"]["total_tokens"] >= self._client.context
        # A short text that fills the limit has sent the model in circles, and so would its halves.
        may_hold_more = len(part.text) > 2 * written or part.images
        if (context_was_full or may_hold_more) and part.halves():
            return await self._read_halves(part)
        remedy = "Use a longer context" if context_was_full else "Raise max_tokens"
        raise DocumentError(
            f"The reply was cut off at {written} tokens. {remedy}, or bound the schema's lists."
        )

    async def _read_halves(self, part: Part) -> Reading:
        halves = part.halves()
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._read(half)) for half in halves]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        earlier, later = (task.result() for task in tasks)
        shared = halves[0].overlap(halves[1])
        overlap = (
            await self._read(shared) if shared.text.strip() and has_unplaced_items(earlier, later) else None
        )
        return merge(earlier, later, self._task.schema.validator, overlap)

    def _body(self, part: Part) -> Json:
        """Builds the chat request for a part. What all documents share comes first, for the prefix cache."""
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
        body: Json = {"temperature": 0, "max_tokens": MAX_TOKENS} | task.fields
        if _THINKING_FIELDS.isdisjoint({*body, *(body.get("chat_template_kwargs") or ())}):
            body["enable_thinking"] = False
        options = {"quote": task.quote and not images, "locale": task.locale}
        if given := {name: option for name, option in options.items() if option}:
            body["structured_outputs"] = {**task.fields.get("structured_outputs", {}), **given}
        response_format = strict_format("record", schema)
        return body | {"messages": messages, "response_format": response_format, "evidence": True}


def _reading(part: Part, choice: Json) -> Reading:
    if "evidence" not in choice:
        raise ExtractionError("the server gives no `evidence`: it must be a recent Formwork")
    reasons = {
        each["pointer"]: (each["kind"], each.get("reason")) for each in choice.get("interventions") or ()
    }
    evidence = []
    for item in choice["evidence"]:
        if span := item["span"]:
            start, end = span["start"], span["end"]
            span = {"start": part.start + start, "end": part.start + end, "text": part.text[start:end]}
        evidence.append(FieldEvidence.model_validate(item | {"span": span}))
    for pointer, reason in reasons.items():
        # An intervention on a list, such as an ended loop, is shown at the list's last value.
        if touched := [each for each in evidence if f"{each.pointer}/".startswith(f"{pointer}/")]:
            touched[-1].intervention, touched[-1].reason = reason
    return Reading(json.loads(choice["message"]["content"]), evidence)


def _place(passage: Passage, content: Content) -> None:
    """Gives a passage its line and, in a paged document, its page and box."""
    text, start, end = content.text, passage.start, passage.end
    before = text[max(start - _SHOWN_CHARACTERS, 0) : start].rpartition("\n")[2]
    after = text[end : end + _SHOWN_CHARACTERS].partition("\n")[0]
    passage.context = " ".join(f"{before}{passage.text}{after}".split())
    if place := content.locate(start, end):
        passage.page, passage.box = place.page, list(place.box)


def _is_too_long(refusal: ApiError) -> bool:
    return refusal.code == "context_length_exceeded" or refusal.status == 413


def _failure(refusal: ApiError) -> Exception:
    """Converts an API error to one document's error, or to the whole run's if every document would get it."""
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
