"""The scheduler's running and waiting queues: admission to the KV cache, preemption and removal."""

from bisect import bisect_left
from collections import Counter

from formwork.engine.cache.manager import CacheManager
from formwork.engine.core.host_time import Stopwatch
from formwork.engine.core.policy import FairPolicy
from formwork.engine.core.sequence import FINISHED, NEW, RUNNING, WAITING, Sequence
from formwork.engine.output.stream import Stream
from formwork.engine.stats import Totals


class Residency:
    """Admits sequences to the caches, and preempts them when those are full.

    Running sequences hold their part of the caches, and are kept oldest first. Waiting ones hold none.
    """

    def __init__(self, cache: CacheManager, policy: FairPolicy, max_running: int, totals: Totals) -> None:
        self.max_running = max_running
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self._cache = cache
        self._policy = policy
        self._totals = totals
        self._running_choices: Counter[Stream] = Counter()
        self._blocked: Sequence | None = None
        """The most urgent waiting sequence that did not fit. None with a later deadline is admitted first."""

    def enqueue(self, sequence: Sequence) -> None:
        cached = self._cache.look_up(sequence.reusable_hashes())
        self._policy.note_prefill(sequence, len(sequence.tokens) - cached)
        self.waiting.append(sequence)

    def secure(self) -> None:
        """Allocates KV blocks for the running sequences before a step, preempting the newest if need be.

        It then tries again to admit the most urgent waiting sequence that did not fit.
        """
        for sequence in [each for each in self.running if len(each.tokens) > each.allocation.capacity]:
            while sequence.status is RUNNING and not self._cache.allocate(
                sequence.allocation, len(sequence.tokens)
            ):
                self.preempt(next(each for each in reversed(self.running) if each.status is RUNNING))
        blocked, self._blocked = self._blocked, None
        if blocked and not self.admit(blocked) and self._blocked and (victim := self._spare_choice()):
            self.preempt(victim)
            self.admit(blocked)

    def admit(self, sequence: Sequence) -> bool:
        """Starts a waiting sequence if it is its turn and it fits the KV cache.

        Returns whether it now runs: forced tokens alone may have finished it.
        """
        blocked = self._blocked
        if blocked and blocked is not sequence and blocked.priority.deadline <= sequence.priority.deadline:
            return False
        if len(self.running) >= self.max_running:
            return self._block(sequence)
        if sequence.status is NEW and not self._open(sequence):
            return False
        hashes = sequence.reusable_hashes()
        if self._follows_another(sequence, hashes):
            return False
        # A spare block for each running sequence keeps a newcomer from being preempted at once.
        allocation, spare = sequence.allocation, len(self.running) * self._cache.block_size
        if not (
            self._cache.attach(allocation, hashes)
            and self._cache.allocate(allocation, len(sequence.tokens), spare)
        ):
            self._cache.free(allocation)
            return self._block(sequence)
        self._start(sequence)
        return True

    def preempt(self, sequence: Sequence) -> None:
        """Preempts a running sequence, and frees its part of the caches.

        When its turn comes again, it recomputes what the caches have lost.
        """
        self.requeue(sequence)
        self._totals.preemptions += 1

    def requeue(self, sequence: Sequence) -> None:
        self._leave(sequence)
        sequence.status = WAITING
        self.enqueue(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Removes a sequence from the scheduler, frees its KV blocks, and reports its error if it has one."""
        if sequence.error:
            sequence.output.fail(sequence.error)
        self._leave(sequence)
        sequence.status = FINISHED
        sequence.state.release()

    def _open(self, sequence: Sequence) -> bool:
        sequence.status = WAITING
        self._totals.prompt_tokens += len(sequence.request.prompt)
        stopwatch = Stopwatch()
        try:
            sequence.open()
        except Exception as error:
            sequence.note_failure(error)
        stopwatch.end_turn(sequence.host_time)
        if sequence.error or sequence.output.finished:
            self.remove(sequence)
        return sequence.status is WAITING

    def _start(self, sequence: Sequence) -> None:
        self._leave_queue(sequence)
        self.running.append(sequence)
        self._running_choices[sequence.output.stream] += 1
        sequence.status = RUNNING
        self._policy.note_prefill(sequence, sequence.num_uncomputed)
        usage = sequence.output.usage
        if not usage.forward_passes:
            usage.cached_tokens = min(sequence.allocation.num_computed, usage.prompt_tokens)
            self._totals.prefix_cache_queries += usage.prompt_tokens
            self._totals.prefix_cache_hits += usage.cached_tokens

    def _leave(self, sequence: Sequence) -> None:
        if sequence.status in (NEW, WAITING):
            self._leave_queue(sequence)
        else:
            self.running.remove(sequence)
            stream = sequence.output.stream
            self._running_choices[stream] -= 1
            if not self._running_choices[stream]:
                del self._running_choices[stream]
            self._cache.free(sequence.allocation)

    def _leave_queue(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        if self._blocked is sequence:
            self._blocked = None

    def _block(self, sequence: Sequence) -> bool:
        """Gives a sequence that did not fit first claim on free room, unless its request already runs."""
        if sequence.output.stream not in self._running_choices:
            self._blocked = sequence
        return False

    def _spare_choice(self) -> Sequence | None:
        """Returns a sequence to preempt: the newest of the request with the most choices, if several."""
        idle = [each for each in reversed(self.running) if each.status is RUNNING]
        victim = max(idle, key=lambda each: self._running_choices[each.output.stream], default=None)
        return victim if victim and self._running_choices[victim.output.stream] > 1 else None

    def _follows_another(self, sequence: Sequence, hashes: list[bytes]) -> bool:
        """Whether a waiting sequence should let a running one first compute the prefix that they share."""
        size, is_heavy = self._cache.block_size, sequence.priority.is_heavy
        leaders = [
            each
            for each in self.running
            if each.priority.is_prefilling and each.priority.is_heavy <= is_heavy
        ]
        worthwhile = self._cache.look_up(hashes) + self._policy.heavy_tokens if leaders else 0
        for leader in leaders:
            common = _common_prefix(hashes, leader.settled_hashes(len(leader.tokens)))
            if common * size > max(worthwhile, leader.allocation.num_computed):
                leader.allocation.branch_points.add(common)
                return True
        return False


def _common_prefix(ours: list[bytes], theirs: list[bytes]) -> int:
    """Returns how many leading block hashes two lists share, by bisection: each covers those before."""
    return bisect_left(
        range(min(len(ours), len(theirs))), True, key=lambda index: ours[index] != theirs[index]
    )
