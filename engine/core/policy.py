"""The order in which sequences are served, so that a short request waits little and a long one never starves.

Time is counted in scheduled tokens. Work is due when twice its own size has been scheduled since it was
ready, and the earliest deadline goes first: small work passes large work, but only for so long.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from formwork.engine.core.sequence import Sequence

PATIENCE = 2
LONG_PROMPT_STEPS = 4
HEAVY_SHARE = 8
"""Beside other work, heavy work gets one part in this many of a step: no more, and no less."""


@dataclass
class _Priority:
    deadline: int
    prefill_tokens: int
    """What it had to compute before its first choice. Zero once it has made one."""


class FairPolicy:
    """*Heavy* work is a prompt of many steps, or a request with more choices than the heavy share."""

    def __init__(self, step_tokens: int) -> None:
        self.heavy_tokens = max(step_tokens // HEAVY_SHARE, 1)
        self._long_prompt = LONG_PROMPT_STEPS * step_tokens
        self._clock = 0
        self._priorities: dict[Sequence, _Priority] = {}

    def advance(self, num_tokens: int) -> None:
        self._clock += num_tokens

    def note_prefill(self, sequence: Sequence, num_tokens: int) -> None:
        """A sequence keeps its first deadline when the cache's answer changes, or it is preempted."""
        priority = self._priorities.setdefault(sequence, _Priority(self._clock + PATIENCE * num_tokens, 0))
        priority.prefill_tokens = num_tokens

    def note_choice(self, sequence: Sequence) -> None:
        self._priorities[sequence] = _Priority(self._clock + PATIENCE * sequence.num_uncomputed, 0)

    def forget(self, sequence: Sequence) -> None:
        del self._priorities[sequence]

    def deadline(self, sequence: Sequence) -> int:
        return self._priorities[sequence].deadline

    def is_prefilling(self, sequence: Sequence) -> bool:
        return self._priorities[sequence].prefill_tokens > 0

    def is_heavy(self, sequence: Sequence) -> bool:
        long_prompt = self._priorities[sequence].prefill_tokens > self._long_prompt
        return long_prompt or sequence.request.choices > self.heavy_tokens

    def order(self, sequences: Iterable[Sequence]) -> tuple[list[Sequence], list[Sequence]]:
        """The ordinary ones, with running streams before prompts, and the heavy ones."""
        ordinary: list[Sequence] = []
        heavy: list[Sequence] = []
        for sequence in sorted(sequences, key=self.deadline):
            (heavy if self.is_heavy(sequence) else ordinary).append(sequence)
        return sorted(ordinary, key=self.is_prefilling), heavy
