"""The order in which sequences are served, so that a short request waits little and a long one never starves.

Time is counted in scheduled tokens. Work is due when twice its own size has been scheduled since it was
ready, and the earliest deadline goes first: small work passes large work, but only for so long.
"""

from collections.abc import Iterable
from operator import attrgetter

from formwork.engine.core.sequence import Sequence

PATIENCE = 2
LONG_PROMPT_STEPS = 4
HEAVY_SHARE = 8
"""Very long prompts and requests with many choices get one part in this many of a contended step."""

_DEADLINE = attrgetter("priority.deadline")


class FairPolicy:
    """Orders the sequences that compete for a step's token budget.

    *Heavy* work is a prompt of many steps, or a request with more choices than the heavy share.
    """

    def __init__(self, step_tokens: int) -> None:
        self.heavy_tokens = max(step_tokens // HEAVY_SHARE, 1)
        self._long_prompt = LONG_PROMPT_STEPS * step_tokens
        self._clock = 0

    def advance(self, num_tokens: int) -> None:
        self._clock += num_tokens

    def note_prefill(self, sequence: Sequence, num_tokens: int) -> None:
        """Gives a sequence the scheduling deadline by which its prefill is due.

        A sequence keeps its first deadline if it is preempted, or if its prefix cache hit changes.
        """
        priority = sequence.priority
        if priority.deadline < 0:
            priority.deadline = self._clock + PATIENCE * num_tokens
        priority.is_prefilling = num_tokens > 0
        priority.is_heavy = num_tokens > self._long_prompt or sequence.request.choices > self.heavy_tokens

    def note_choice(self, sequence: Sequence) -> None:
        priority = sequence.priority
        if priority.is_prefilling:
            self.note_prefill(sequence, 0)
        priority.deadline = self._clock + PATIENCE * sequence.num_uncomputed

    def order(self, sequences: Iterable[Sequence]) -> tuple[list[Sequence], list[Sequence]]:
        """Orders sequences by deadline, as two lists: decoding and then prefilling ones, and heavy ones."""
        streams: list[Sequence] = []
        prompts: list[Sequence] = []
        heavy: list[Sequence] = []
        for sequence in sorted(sequences, key=_DEADLINE):
            priority = sequence.priority
            (heavy if priority.is_heavy else prompts if priority.is_prefilling else streams).append(sequence)
        return streams + prompts, heavy
