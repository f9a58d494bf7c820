"""Chooses how a GPU's steps overlap the host's work, which decides whether they can have drafts."""

from formwork.engine.core.stepper import Overlap
from formwork.engine.speculative.cost_model import HOST_SEQUENCE_SECONDS, CostModel

HOST_STEP_SECONDS = 300e-6
"""About how many seconds the host takes for a step, apart from its work for each sequence."""
DRAFTING_FACTOR = 1.5
"""How many times longer the host takes for a reply with drafts than for one without."""
HOPED_PASSES = 1.2
"""The passes that drafts are assumed to save until measured. It is above 1, so any batch tries them."""
RATE = 0.1
FADING_RATE = 0.001
LARGEST_SURPRISE = 2
"""The multiple of the usual host time at which a step's is clipped, since it may have set up a request."""
SWITCHING_GAIN = 0.03
"""The share of the time that another overlap must save, since the device is idle during a change."""


class OverlapChooser:
    """Predicts each overlap's time from the device's cost model and the host's measured time.

    Its running means are for a *turn*: one sequence's share of one pass without drafts.
    """

    def __init__(self, cost_model: CostModel) -> None:
        self._cost_model = cost_model
        self._turns_saved = HOPED_PASSES
        self._host_seconds = HOST_SEQUENCE_SECONDS
        self._tokens = 1.0
        self._chosen = Overlap.NONE

    def observe_drafted(self, saved: list[int], tokens: int, host_seconds: float) -> None:
        """Learns from a step that could have drafts. `saved` has the passes that each sequence saved."""
        if saved:
            self._turns_saved += RATE * (sum(saved) / len(saved) - self._turns_saved)
        self._observe(len(saved) + sum(saved), tokens, (host_seconds - HOST_STEP_SECONDS) / DRAFTING_FACTOR)

    def observe_undrafted(self, turns: int, tokens: int, host_seconds: float) -> None:
        """Learns from a step of overlap scheduling. What drafts last saved fades, so they get another try."""
        self._turns_saved += FADING_RATE * (HOPED_PASSES - self._turns_saved)
        self._observe(turns, tokens, host_seconds - HOST_STEP_SECONDS)

    def choose(self, sequences: int) -> Overlap:
        """Returns the overlap that would soonest get as far as one drafted step of so many sequences."""
        passes, tokens, host = 1 + self._turns_saved, self._tokens * sequences, self._host_seconds * sequences
        drafting, device = passes * host * DRAFTING_FACTOR, self._cost_model.seconds
        seconds = {
            Overlap.NONE: device(passes * tokens, passes * sequences) + drafting + HOST_STEP_SECONDS,
            Overlap.SCHEDULING: passes * max(device(tokens, sequences), host + HOST_STEP_SECONDS),
            Overlap.HALVES: max(
                2 * device(passes * tokens / 2, passes * sequences / 2), drafting + 2 * HOST_STEP_SECONDS
            ),
        }
        seconds[self._chosen] *= 1 - SWITCHING_GAIN
        self._chosen = min(seconds, key=seconds.__getitem__)
        return self._chosen

    def _observe(self, turns: int, tokens: int, host_seconds: float) -> None:
        if turns:
            # The clip could never lift a mean of zero.
            most = LARGEST_SURPRISE * max(self._host_seconds, HOST_SEQUENCE_SECONDS)
            self._host_seconds += RATE * (min(max(host_seconds, 0) / turns, most) - self._host_seconds)
            self._tokens += RATE * (tokens / turns - self._tokens)
