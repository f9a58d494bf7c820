"""Which replica gets a request. Knows nothing of Ray."""

import random
from collections.abc import Collection, Mapping

from cachetools import LRUCache

from formwork.server.cluster.affinity import Affinity

REMEMBERED_KEYS = 16_384
"""How many cache keys the router remembers for each replica: about two million characters of prompt."""
SLACK = 4
IMBALANCE = 1.5


class Policy:
    """Ranks the replicas for a request.

    Remembers what each replica was sent, as an estimate of what its caches hold.
    """

    def __init__(self, max_running: int) -> None:
        self._max_running = max_running
        self._held: dict[str, LRUCache[int, None]] = {}

    def rank(self, affinity: Affinity, loads: Mapping[str, int]) -> list[str]:
        """The replicas to try, best first. `loads` counts the requests on each live replica."""
        if affinity.owner and affinity.owner in loads:
            # No other replica could answer, so load does not matter.
            return [affinity.owner]
        least = min(loads.values())

        def preference(replica: str) -> tuple[int, int, float]:
            saving = 0 if self._overloaded(loads[replica], least) else self._saving(replica, affinity)
            return -saving, loads[replica], random.random()

        return sorted(loads, key=preference)

    def record(self, replica: str, affinity: Affinity) -> None:
        self._held.setdefault(replica, LRUCache(REMEMBERED_KEYS)).update(dict.fromkeys(affinity.keys))

    def keep_only(self, replicas: Collection[str]) -> None:
        self._held = {replica: held for replica, held in self._held.items() if replica in replicas}

    def _overloaded(self, load: int, least: int) -> bool:
        would_wait_needlessly = least < self._max_running <= load
        return would_wait_needlessly or load > IMBALANCE * least + SLACK

    def _saving(self, replica: str, affinity: Affinity) -> int:
        held = self._held.get(replica, ())
        return sum(worth for key, worth in affinity.keys.items() if key in held)
