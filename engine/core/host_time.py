"""How much of the host's time one sequence takes, which shows whether its constraint is slow to match."""

STEP_ALLOWANCE_SECONDS = 0.01
"""About twenty times what a usual sequence takes in a step."""
SLOW_OVERTIME_SECONDS = 0.04
MAX_OVERTIME_SECONDS = 1.0
"""Bounds how long a sequence stays slow after one very slow step: a hundred steps."""


class HostTime:
    def __init__(self) -> None:
        self.slow = False
        self._overtime = 0.0

    def charge(self, seconds: float) -> None:
        self._overtime += seconds

    def end_step(self) -> None:
        self._overtime = min(max(self._overtime - STEP_ALLOWANCE_SECONDS, 0), MAX_OVERTIME_SECONDS)
        self.slow = self._overtime > SLOW_OVERTIME_SECONDS
