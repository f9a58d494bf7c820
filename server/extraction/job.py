"""One run of `formwork extract`: documents in order, each from an earlier run or from the model."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field

from formwork.server.batch.concurrency import in_order
from formwork.server.extraction.documents import Document
from formwork.server.extraction.extractor import Extractor
from formwork.server.extraction.records import Record
from formwork.server.extraction.saved import SavedRecords

_FAILURES_KEPT = 5


@dataclass
class Tally:
    documents: int = 0
    done_earlier: int = 0
    to_ask: int = 0
    """How many documents need the model."""
    written: int = 0
    failed: int = 0
    first_failures: list[Record] = field(default_factory=list)


class Job:
    def __init__(self, documents: Callable[[], Iterator[Document]], saved: SavedRecords) -> None:
        """Goes through the documents once, so that a fault in a table is found before any work."""
        self._documents = documents
        self._saved = saved
        self.tally = Tally()
        for document in documents():
            self.tally.documents += 1
            if saved.get(saved.key(document)):
                self.tally.done_earlier += 1
            elif not document.error:
                self.tally.to_ask += 1

    async def run(
        self, extractor: Extractor | None, ahead: int, on_record: Callable[[Document, Record], None]
    ) -> None:
        """`extractor` may be None if `tally.to_ask` is 0. At most `ahead` documents are held at once."""
        tasks = (asyncio.create_task(self._record(each, extractor)) for each in self._documents())
        with closing(in_order(tasks, ahead)) as ordered:
            for task in ordered:
                document, record = await task
                self.tally.written += 1
                if record.error:
                    self.tally.failed += 1
                    if len(self.tally.first_failures) < _FAILURES_KEPT:
                        self.tally.first_failures.append(record)
                on_record(document, record)

    async def _record(self, document: Document, extractor: Extractor | None) -> tuple[Document, Record]:
        key = self._saved.key(document)
        if record := self._saved.get(key):
            record.id = document.id
        elif extractor is None:
            record = Record(id=document.id, error=document.error or "It changed during the run.")
        else:
            record = await extractor.record(document)
            if key and not record.error:
                self._saved.put(key, record)
        return document, record
