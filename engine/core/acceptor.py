"""Ends an engine step: appends the sampled tokens to their sequences, and streams the output."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from formwork.engine.core.host_time import Stopwatch
from formwork.engine.core.scheduled import ScheduledRequest
from formwork.engine.core.scheduler import Scheduler
from formwork.engine.core.verification import take_draft
from formwork.engine.protocols import Sample
from formwork.engine.stats import Totals


class Acceptor:
    """Applies a step's samples to their sequences.

    A sequence whose constraint is slow is set aside, so that no step waits for it.

    Its samples are taken, and its next mask filled, on a thread that only such sequences share. It stays
    in flight until then, and so sits out the steps that the others take meanwhile.
    """

    def __init__(self, scheduler: Scheduler, totals: Totals, on_return: Callable[[], None]) -> None:
        self._scheduler = scheduler
        self._totals = totals
        self._on_return = on_return
        self._aside = ThreadPoolExecutor(1, "formwork-slow")

    def accept(self, batch: list[ScheduledRequest], samples: list[Sample]) -> None:
        first, stopwatch = 0, Stopwatch()
        for scheduled in batch:
            sequence, own = scheduled.sequence, samples[first : (first := first + len(scheduled.logit_rows))]
            if scheduled.rows and sequence.state.grammar:
                sequence.host_time.end_step()
                # One that was released early may be in the next pass already, and is set aside after that.
                if sequence.host_time.slow and not scheduled.released_early:
                    taking = asyncio.wrap_future(self._aside.submit(self._take_and_mask, scheduled, own))
                    taking.add_done_callback(partial(self._return_late, scheduled))
                    continue
            self._take(scheduled, own)
            self._return(scheduled)
            stopwatch.end_turn(sequence.host_time)

    def close(self) -> None:
        self._aside.shutdown(cancel_futures=True)

    def _take(self, scheduled: ScheduledRequest, samples: list[Sample]) -> None:
        sequence = scheduled.sequence
        if scheduled.released_early and scheduled.rows:
            sequence.tokens.pop()  # The placeholder.
        if sequence.output.finished or sequence.error:
            return
        retries, scored, draft = sequence.retries, scheduled.num_prompt_rows, scheduled.draft
        try:
            for sample in samples[:scored]:
                sequence.take_prompt_score(sample)
            if scheduled.rows:
                sequence.next_mask = None
                if draft:
                    self._totals.accepted_draft_tokens += take_draft(scheduled, draft, samples[scored:])
                    self._totals.draft_tokens += len(draft.guesses)
                else:
                    sequence.take(samples[scored], drafted=False)
                    scheduled.num_taken = 1
                sequence.settle()
        except Exception as error:
            sequence.note_failure(error)
        if sequence.retries > retries:
            self._totals.grammar_retries += sequence.retries - retries

    def _take_and_mask(self, scheduled: ScheduledRequest, samples: list[Sample]) -> None:
        sequence, state, stopwatch = scheduled.sequence, scheduled.sequence.state, Stopwatch()
        self._take(scheduled, samples)
        started = time.thread_time()
        if state.constrained and not (sequence.output.finished or sequence.error or state.ended):
            try:
                sequence.next_mask = state.new_mask()
            except Exception as error:
                sequence.note_failure(error)
        self._totals.mask_seconds += time.thread_time() - started
        stopwatch.end_turn(sequence.host_time)

    def _return_late(self, scheduled: ScheduledRequest, _: object) -> None:
        self._return(scheduled)
        self._on_return()

    def _return(self, scheduled: ScheduledRequest) -> None:
        sequence = scheduled.sequence
        if not sequence.output.finished and not sequence.error:
            try:
                sequence.send()
            except Exception as error:
                sequence.note_failure(error)
        self._scheduler.update_from_output(scheduled)
