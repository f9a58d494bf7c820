"""How much of the host's time one sequence takes, which shows whether its constraint is slow to match."""

from time import thread_time

STEP_ALLOWANCE_SECONDS = 0.01
"""About twenty times what a usual sequence takes in a step."""
SLOW_OVERTIME_SECONDS = 0.04
MAX_OVERTIME_SECONDS = 1.0
"""Bounds how long a sequence stays slow after one very slow step: a hundred steps."""


class HostTime:
    """A context manager that charges what its block takes. For one thread at a time."""

    def __init__(self, is_measured: bool) -> None:
        self.slow = False
        self._is_measured = is_measured
        self._overtime = 0.0
        self._started = 0.0

    def __enter__(self) -> None:
        if self._is_measured:
            self._started = thread_time()

    def __exit__(self, *_: object) -> None:
        if self._is_measured:
            self._overtime += thread_time() - self._started

    def end_step(self) -> None:
        self._overtime = min(max(self._overtime - STEP_ALLOWANCE_SECONDS, 0), MAX_OVERTIME_SECONDS)
        self.slow = self._overtime > SLOW_OVERTIME_SECONDS
