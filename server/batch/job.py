"""One run over an input file, holding only the requests that are in flight."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from formwork.server.batch.lines import BadLine, RequestLine, read_lines
from formwork.server.batch.results import BatchError, Results
from formwork.server.errors import ApiError

Answer = Callable[[str, bytes], Awaitable[dict[str, Any]]]
"""Gives the reply to a route and a body, or raises `ApiError`."""

_FAILURES_KEPT = 5
_RETRY_SECONDS = 0.25


@dataclass
class Tally:
    lines: int = 0
    answered_earlier: int = 0
    answered: int = 0
    cut_off: int = 0
    """Of those answered, how many ended at their token limit."""
    failed: int = 0
    tokens: int = 0
    first_failures: list[BadLine] = field(default_factory=list)

    @property
    def done(self) -> int:
        return self.answered_earlier + self.answered + self.failed


class Job:
    def __init__(self, source: Path, results: Results) -> None:
        """Reads the input through once, so that a conflict with the output is found before any work."""
        self._source = source
        self._results = results
        self.tally = Tally()
        self.needs_model = False
        for line in read_lines(source):
            self.tally.lines += 1
            if results.has_answer(line):
                self.tally.answered_earlier += 1
            elif isinstance(line, RequestLine):
                self.needs_model = True

    async def run(self, answer: Answer, concurrency: int, on_row: Callable[[], None] = lambda: None) -> None:
        requests = self._requests()

        async def work() -> None:
            for line in requests:
                await self._answer(line, answer)
                on_row()

        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(concurrency):
                    workers.create_task(work())
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    def run_without_model(self) -> None:
        """Where no line needs the model, only the bad lines' rows are left to write."""
        for _ in self._requests():
            raise BatchError(f"{self._source} changed while it was being read")

    def _requests(self) -> Iterator[RequestLine]:
        """The lines still to answer. Bad lines get their rows on the way."""
        self._results.keep_only_successes()
        for line in read_lines(self._source):
            if self._results.has_answer(line):
                continue
            if isinstance(line, BadLine):
                self._fail(line)
            else:
                yield line

    async def _answer(self, line: RequestLine, answer: Answer) -> None:
        try:
            reply = await _when_there_is_room(answer, line)
        except ApiError as refusal:
            if refusal.status == 503:
                raise BatchError(f"the engine has stopped: {refusal}") from None
            failure = BadLine(line.number, line.custom_id, refusal.code, str(refusal))
            self._fail(failure, (refusal.status, refusal.body()))
            return
        self._results.write_answer(line, reply)
        self.tally.answered += 1
        self.tally.tokens += reply["usage"].get("completion_tokens") or reply["usage"].get("output_tokens", 0)
        reasons = [choice["finish_reason"] for choice in reply.get("choices", [])]
        self.tally.cut_off += "length" in reasons or reply.get("status") == "incomplete"

    def _fail(self, line: BadLine, response: tuple[int, dict[str, Any]] | None = None) -> None:
        self._results.write_failure(line, response)
        self.tally.failed += 1
        if len(self.tally.first_failures) < _FAILURES_KEPT:
            self.tally.first_failures.append(line)


async def _when_there_is_room(answer: Answer, line: RequestLine) -> dict[str, Any]:
    """Requests for several choices each can fill the engine's queue, which is no fault of theirs."""
    while True:
        try:
            return await answer(line.url, json.dumps(line.body).encode())
        except ApiError as refusal:
            if refusal.status != 429:
                raise
        await asyncio.sleep(_RETRY_SECONDS)
