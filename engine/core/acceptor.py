"""The end of a step: samples become tokens and events, and sequences go back to the scheduler."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

from formwork.engine.core.scheduled import ScheduledRequest
from formwork.engine.core.scheduler import Scheduler
from formwork.engine.core.sequence import Sequence
from formwork.engine.protocols import Sample
from formwork.engine.stats import Totals

STEP_ALLOWANCE_SECONDS = 0.01
"""Of the host's time, for one sequence. A usual one takes a twentieth of it."""
SLOW_OVERTIME_SECONDS = 0.04
MAX_OVERTIME_SECONDS = 1.0
"""So that a hundred quick steps make up for any slow one."""


class Acceptor:
    """A sequence whose constraint is slow is set aside, so that no step waits for it.

    Its samples are taken, and its next mask filled, on a thread that only such sequences share. It stays
    in flight until then, and so sits out the steps that the others take meanwhile.
    """

    def __init__(self, scheduler: Scheduler, totals: Totals, on_return: Callable[[], None]) -> None:
        self._scheduler = scheduler
        self._totals = totals
        self._on_return = on_return
        self._aside = ThreadPoolExecutor(1, "formwork-slow")

    def accept(self, batch: list[ScheduledRequest], samples: list[Sample]) -> None:
        unread = iter(samples)
        for work in batch:
            sequence, own = work.sequence, list(islice(unread, len(work.rows)))
            if own and _review(sequence):
                taking = asyncio.wrap_future(self._aside.submit(self._take_and_mask, work, own))
                taking.add_done_callback(partial(self._return, sequence))
            else:
                self._take(work, own)
                self._land(sequence)

    def close(self) -> None:
        self._aside.shutdown(cancel_futures=True)

    def _take(self, work: ScheduledRequest, samples: list[Sample]) -> None:
        sequence = work.sequence
        if sequence.done or sequence.error:
            return
        retries = sequence.retries
        with sequence.isolated():
            held = work.verify(samples)
            self._totals.accepted_draft_tokens += held
            self._totals.draft_tokens += len(work.guesses)
            sequence.settle()
        self._totals.grammar_retries += sequence.retries - retries

    def _take_and_mask(self, work: ScheduledRequest, samples: list[Sample]) -> None:
        self._take(work, samples)
        sequence, started = work.sequence, time.perf_counter()
        if sequence.reply.constrained and not (sequence.done or sequence.error or sequence.reply.ended):
            with sequence.isolated():
                sequence.next_mask = sequence.reply.new_mask()
        seconds = time.perf_counter() - started
        self._totals.mask_seconds += seconds

    def _return(self, sequence: Sequence, _: object) -> None:
        self._land(sequence)
        self._on_return()

    def _land(self, sequence: Sequence) -> None:
        if not sequence.done and not sequence.error:
            with sequence.isolated():
                sequence.send()
        self._scheduler.land(sequence)


def _review(sequence: Sequence) -> bool:
    """Grant a step's allowance, and say whether the sequence is slow."""
    sequence.overtime = min(max(sequence.overtime - STEP_ALLOWANCE_SECONDS, 0), MAX_OVERTIME_SECONDS)
    sequence.slow = sequence.reply.grammar is not None and sequence.overtime > SLOW_OVERTIME_SECONDS
    return sequence.slow
