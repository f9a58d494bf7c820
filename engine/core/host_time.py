"""Measures the CPU time that each sequence's grammar matching takes, to find the slow ones."""

from time import perf_counter, thread_time

STEP_ALLOWANCE_SECONDS = 0.01
"""The CPU time that a sequence's grammar work may take in a step: about twenty times the usual."""
SLOW_OVERTIME_SECONDS = 0.04
MAX_OVERTIME_SECONDS = 1.0
"""The cap on a sequence's accumulated excess CPU time, so that it counts as slow for at most 100 steps."""
NEGLIGIBLE_SECONDS = 0.0005


class HostTime:
    def __init__(self) -> None:
        self.slow = False
        self._overtime = 0.0

    def charge(self, seconds: float) -> None:
        self._overtime += seconds

    def end_step(self) -> None:
        if self._overtime:
            self._overtime = min(max(self._overtime - STEP_ALLOWANCE_SECONDS, 0), MAX_OVERTIME_SECONDS)
        self.slow = self._overtime > SLOW_OVERTIME_SECONDS


class Stopwatch:
    """Measures one thread's CPU time, and charges it to the sequences that the thread works on in turn.

    Only the thread's own time counts, not its waits. That clock takes a system call, so it is read only after
    a turn that was long by the wall clock.
    """

    def __init__(self) -> None:
        self._used = thread_time()
        self._restarted = self._turn_started = perf_counter()

    def end_turn(self, host_time: HostTime) -> None:
        started, self._turn_started = self._turn_started, perf_counter()
        if self._turn_started - started > NEGLIGIBLE_SECONDS:
            used, short_turns = thread_time(), started - self._restarted
            host_time.charge(max(used - self._used - short_turns, 0))
            self._used = used
            self._restarted = self._turn_started = perf_counter()
