"""One run of `formwork batch` over an input file. It holds only the requests that are in flight."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from formwork.server.batch.concurrency import Answer, answer_patiently
from formwork.server.batch.lines import BadLine, RequestLine, read_lines
from formwork.server.batch.results import BatchError, Results, is_cut_off
from formwork.server.errors import ApiError

_FAILURES_KEPT = 5


@dataclass
class Tally:
    lines: int = 0
    answered_earlier: int = 0
    answered: int = 0
    cut_off: int = 0
    """How many replies, of this run and earlier ones, ended at their token limit."""
    invalid: int = 0
    """How many of the replies that were cut off had a constraint, and so are invalid."""
    failed: int = 0
    tokens: int = 0
    first_failures: list[BadLine] = field(default_factory=list)

    @property
    def done(self) -> int:
        return self.answered_earlier + self.answered + self.failed


class Job:
    def __init__(self, source: Path, results: Results, retry_tokens: int | None = None) -> None:
        """Prepares a batch run.

        Reads the input through once, so that a conflict with the output is found before any work.

        With `retry_tokens`, replies that were cut off are asked for again, and no limit is lower than that.
        """
        self._retry_tokens = retry_tokens
        self._source = source
        self._results = results
        self.tally = Tally()
        self.needs_model = False
        for line in read_lines(source):
            self.tally.lines += 1
            earlier = results.earlier_answer(line, retry_cut_off=retry_tokens is not None)
            if isinstance(line, BadLine):
                continue
            if earlier:
                self.tally.answered_earlier += 1
                self._count_cut_off(line, earlier.cut_off)
            else:
                self.needs_model = True

    async def run(self, answer: Answer, concurrency: int, on_row: Callable[[], None] = lambda: None) -> None:
        requests = self._requests(on_row)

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
        """Finishes a batch run that needs no model, by writing an error row for each invalid line."""
        for _ in self._requests(lambda: None):
            raise BatchError(f"{self._source} changed while it was being read")

    def _requests(self, on_row: Callable[[], None]) -> Iterator[RequestLine]:
        """Yields the batch's input lines that need an answer, and writes error rows for invalid ones."""
        self._results.keep_only_answers()
        for line in read_lines(self._source):
            if self._results.earlier_answer(line):
                continue
            if isinstance(line, BadLine):
                self._fail(line)
                on_row()
            else:
                yield line

    async def _answer(self, line: RequestLine, answer: Answer) -> None:
        try:
            body = line.with_token_limit(self._retry_tokens) if self._retry_tokens else line.body
            reply = await answer_patiently(answer, line.url, body)
        except ApiError as refusal:
            if refusal.status == 503:
                raise BatchError(f"the engine has stopped: {refusal}") from None
            failure = BadLine(line.number, line.custom_id, refusal.code, str(refusal))
            self._fail(failure, (refusal.status, refusal.body()))
            return
        self._results.write_answer(line, reply)
        self.tally.answered += 1
        self.tally.tokens += reply["usage"].get("completion_tokens") or reply["usage"].get("output_tokens", 0)
        self._count_cut_off(line, is_cut_off(reply))

    def _count_cut_off(self, line: RequestLine, cut_off: bool) -> None:
        self.tally.cut_off += cut_off
        self.tally.invalid += cut_off and line.must_finish

    def _fail(self, line: BadLine, response: tuple[int, dict[str, Any]] | None = None) -> None:
        self._results.write_failure(line, response)
        self.tally.failed += 1
        if len(self.tally.first_failures) < _FAILURES_KEPT:
            self.tally.first_failures.append(line)
