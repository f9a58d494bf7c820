"""The end of a step: samples become tokens and events, and sequences go back to the scheduler."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

from formwork.engine.core.scheduled import ScheduledRequest
from formwork.engine.core.scheduler import Scheduler
from formwork.engine.core.verification import take_samples
from formwork.engine.protocols import Sample
from formwork.engine.stats import Totals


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
        for scheduled in batch:
            sequence, own = scheduled.sequence, list(islice(unread, len(scheduled.logit_rows)))
            if scheduled.rows and sequence.state.grammar:
                sequence.host_time.end_step()
            if scheduled.rows and sequence.host_time.slow:
                taking = asyncio.wrap_future(self._aside.submit(self._take_and_mask, scheduled, own))
                taking.add_done_callback(partial(self._return_late, scheduled))
            else:
                self._take(scheduled, own)
                self._return(scheduled)

    def close(self) -> None:
        self._aside.shutdown(cancel_futures=True)

    def _take(self, scheduled: ScheduledRequest, samples: list[Sample]) -> None:
        sequence = scheduled.sequence
        if sequence.output.finished or sequence.error:
            return
        retries = sequence.retries
        with sequence.isolated():
            accepted = take_samples(scheduled, samples)
            self._totals.accepted_draft_tokens += accepted
            self._totals.draft_tokens += len(scheduled.guesses)
            sequence.settle()
        self._totals.grammar_retries += sequence.retries - retries

    def _take_and_mask(self, scheduled: ScheduledRequest, samples: list[Sample]) -> None:
        self._take(scheduled, samples)
        sequence, started = scheduled.sequence, time.perf_counter()
        if sequence.state.constrained and not (
            sequence.output.finished or sequence.error or sequence.state.ended
        ):
            with sequence.isolated():
                sequence.next_mask = sequence.state.new_mask()
        seconds = time.perf_counter() - started
        self._totals.mask_seconds += seconds

    def _return_late(self, scheduled: ScheduledRequest, _: object) -> None:
        self._return(scheduled)
        self._on_return()

    def _return(self, scheduled: ScheduledRequest) -> None:
        sequence = scheduled.sequence
        if not sequence.output.finished and not sequence.error:
            with sequence.isolated():
                sequence.send()
        self._scheduler.update_from_output(scheduled)
