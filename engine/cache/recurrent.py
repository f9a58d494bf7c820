"""The cache of recurrent layers: each running sequence's state, and snapshots that prompts start from."""

from dataclasses import dataclass, field

from formwork.engine.cache.blocks import BlockPool
from formwork.engine.cache.specs import RecurrentSpec, StatePlan


@dataclass
class RecurrentState:
    """One sequence's part of the recurrent layers' cache: a state slot, and a ring buffer of its inputs."""

    slot: int
    ring: int
    position: int
    """How many tokens the saved recurrent state covers. A ring buffer has the inputs of later ones."""
    source: int | None
    """The slot that holds a sequence's recurrent state.

    That is its own slot, a prefix cache snapshot before its first pass, or None for a zero state.
    """
    snapshots: list[tuple[int, bytes]] = field(default_factory=list)
    """The slots in which this pass saves recurrent state for the prefix cache, with their hashes."""

    @property
    def held(self) -> list[int]:
        borrowed = [] if self.source in (None, self.slot) else [self.source]
        return [self.slot, *borrowed, *(slot for slot, _ in self.snapshots)]


class RecurrentCache:
    """Allocates the recurrent layers' cache: slots for their states, and ring buffers for recent inputs.

    A snapshot is a slot that is shared under the hash of the block at whose end it was taken.
    """

    def __init__(self, spec: RecurrentSpec) -> None:
        self.pool = BlockPool(spec.slot_count)
        self.max_replay = spec.ring_tokens // 3
        """The most tokens by which a saved recurrent state may lag behind its sequence.

        Each pass recomputes the recurrence over those tokens.
        """
        self.max_draft = spec.ring_tokens - self.max_replay
        self._rings = list(reversed(range(spec.ring_count)))

    @property
    def has_room(self) -> bool:
        # Starting from an idle snapshot takes a free slot too.
        return bool(self._rings) and self.pool.num_free >= 2

    def adopt(self, snapshot: bytes | None, position: int) -> RecurrentState:
        source = None if snapshot is None else self.pool.acquire(snapshot)
        return RecurrentState(self.pool.allocate(), self._rings.pop(), position, source)

    def plan(self, state: RecurrentState, stable: int, end: int, snapshots: dict[int, bytes]) -> StatePlan:
        """Plans how a pass up to token `end` reads and saves one sequence's recurrent state.

        No rollback is expected to before position `stable`.
        """
        keep = max(state.position, min(stable, end), end - self.max_replay)
        saves = [] if (state.source, state.position) == (state.slot, keep) else [(keep, state.slot)]
        for position, block_hash in snapshots.items():
            if block_hash not in self.pool and self.pool.num_free:
                state.snapshots.append((self.pool.allocate(), block_hash))
                saves.append((position, state.snapshots[-1][0]))
        plan = StatePlan(state.source, state.position, tuple(sorted(saves)), state.ring, keep)
        state.position = keep
        return plan

    def commit(self, state: RecurrentState) -> None:
        """Updates a sequence's recurrent state once the planned pass has run."""
        for slot, block_hash in state.snapshots:
            self.pool.share(slot, block_hash)
        for slot in state.held[1:]:
            self.pool.free(slot)
        state.source, state.snapshots = state.slot, []

    def free(self, state: RecurrentState) -> None:
        for slot in state.held:
            self.pool.free(slot)
        self._rings.append(state.ring)
