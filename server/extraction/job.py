"""One run of `formwork extract`: documents in order, each from an earlier run or from the model."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field

from formwork.server.batch.concurrency import in_order
from formwork.server.extraction.documents import Document
from formwork.server.extraction.extractor import Extractor
from formwork.server.extraction.output.saved import SavedRun
from formwork.server.extraction.records import Record

_FAILURES_KEPT = 5


@dataclass
class Tally:
    documents: int = 0
    done_earlier: int = 0
    to_ask: int = 0
    """How many of the run's documents have no saved record, and so need the model."""
    written: int = 0
    failed: int = 0
    interventions: Counter[str] = field(default_factory=Counter)
    """How many values the server repaired or otherwise intervened on, by kind of intervention."""
    to_review: int = 0
    uncertified: set[str] = field(default_factory=set)
    """The server's reasons why a tuned model's review threshold did not hold in this run."""
    first_failures: list[Record] = field(default_factory=list)


class Job:
    def __init__(self, documents: Callable[[], Iterator[Document]], saved: SavedRun) -> None:
        """Prepares an extraction run. It goes through the documents once, to find faults before any work."""
        self._documents = documents
        self._saved = saved
        self.tally = Tally()
        for document in documents():
            self.tally.documents += 1
            if (digest := document.digest()) and saved.get(digest):
                self.tally.done_earlier += 1
            elif not document.error:
                self.tally.to_ask += 1

    async def run(
        self, extractor: Extractor | None, ahead: int, on_record: Callable[[Document, Record], None]
    ) -> None:
        """Runs the extraction, with at most `ahead` documents in memory.

        `extractor` may be None if no document needs the model.
        """
        tasks = (asyncio.create_task(self._record(each, extractor)) for each in self._documents())
        with closing(in_order(tasks, ahead)) as ordered:
            for task in ordered:
                document, digest, record = await task
                self._saved.stage(digest, record)
                self.tally.written += 1
                self.tally.interventions.update(filter(None, (item.intervention for item in record.evidence)))
                self.tally.to_review += any(item.review for item in record.evidence)
                self.tally.uncertified.update(filter(None, (item.uncertified for item in record.evidence)))
                if record.error:
                    self.tally.failed += 1
                    if len(self.tally.first_failures) < _FAILURES_KEPT:
                        self.tally.first_failures.append(record)
                on_record(document, record)

    async def _record(
        self, document: Document, extractor: Extractor | None
    ) -> tuple[Document, bytes | None, Record]:
        digest = document.digest()
        record = self._saved.get(digest) if digest else None
        if record is None and extractor is None:
            record = Record(id=document.id, error=document.error or "It changed during the run.")
        elif record is None:
            assert extractor is not None
            record = await extractor.record(document)
            if digest and not record.error:
                self._saved.put(digest, record)
        record.id, record.kept = document.id, document.kept
        return document, digest, record
