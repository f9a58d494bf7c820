"""What followed each context in earlier replies."""

from collections.abc import Hashable, Iterable

from cachetools import LRUCache

Outcome = int | str
"""A token, or the name of the source that had proposed the token."""

MAX_CONTEXTS = 32_768
MAX_FIELDS = 2048
MAX_OUTCOMES = 4
MEMORY = 64
"""A context's counts are halved at this total, so that they follow a change of workload."""


class History:
    """The drafter's statistics of earlier replies.

    Every key must hold the request's `private_salt`, so that no user's text shapes another's drafts.

    Only the keys' hashes are kept, since a key may be large.
    """

    def __init__(self) -> None:
        self.key_gaps: LRUCache[int, bytes] = LRUCache(MAX_FIELDS)
        """What a tenant's prompts put between a key's name and its value."""
        self.start_marks: LRUCache[int, dict[int, float]] = LRUCache(MAX_FIELDS)
        """For each field, how often each mark was at the start of its value."""
        self.counts: LRUCache[int, tuple[float, dict[Outcome, float]]] = LRUCache(MAX_CONTEXTS)

    def odds(
        self, prior: dict[Outcome, float], contexts: Iterable[Hashable], smoothing: float
    ) -> dict[Outcome, float]:
        """Refine `prior` by each context in turn, from general to specific.

        `smoothing` is how many observations a context needs to weigh as much as all that came before it.
        """
        odds = prior
        for context in contexts:
            if entry := self.counts.get(hash(context)):
                total, counts = entry
                odds = {outcome: chance * smoothing / (total + smoothing) for outcome, chance in odds.items()}
                for outcome, count in counts.items():
                    odds[outcome] = odds.get(outcome, 0) + count / (total + smoothing)
        return odds

    def outcomes(self, context: Hashable) -> Iterable[Outcome]:
        entry = self.counts.get(hash(context))
        return entry[1] if entry else ()

    def observe(self, contexts: Iterable[Hashable], outcome: Outcome) -> None:
        for context in contexts:
            total, counts = self.counts.get(hash(context)) or (0, {})
            if outcome not in counts and len(counts) == MAX_OUTCOMES:
                del counts[min(counts, key=counts.__getitem__)]
            counts[outcome] = counts.get(outcome, 0) + 1
            total += 1
            if total >= MEMORY:
                total, counts = total / 2, {known: count / 2 for known, count in counts.items()}
            self.counts[hash(context)] = total, counts
