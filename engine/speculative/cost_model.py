"""What a step costs on this machine, and so when a guess pays."""

import numpy as np

from formwork.engine.core.stepper import Overlap

RETENTION = 0.998
WARM_UP_STEPS = 8
GUESS_SECONDS = 25e-6
"""About what the host takes to forecast one position."""
HOST_STEP_SECONDS = 300e-6
HOST_SEQUENCE_SECONDS = 100e-6
"""About what the host takes between two passes that draft: for the step, and for each sequence."""
HOPED_PASSES = 1.2
"""What drafts are assumed to save until they are seen. Above 1, so that a batch of any size tries them."""


class Savings:
    """How many passes drafts and forced runs have lately saved a sequence in a step."""

    def __init__(self) -> None:
        self.passes = HOPED_PASSES

    def observe(self, passes: float) -> None:
        self.passes += (passes - self.passes) / 10

    def fade(self) -> None:
        """A step that runs ahead shows nothing, so the estimate drifts back until drafts get another try."""
        self.passes += (HOPED_PASSES - self.passes) / 1000


class CostModel:
    """Fits seconds = fixed + per_token * tokens + per_row * logit rows to the recent steps."""

    def __init__(self) -> None:
        self._fixed, self._per_token, self._per_row = 8.0, 1.0, 0.0
        self._gram = np.zeros((3, 3))
        self._moments = np.zeros(3)
        self._steps = 0

    def observe(self, tokens: int, rows: int, seconds: float) -> None:
        # Divided by the time, so that it is the relative error that counts, and a stall weighs little.
        scaled = np.array([1, tokens, rows]) / max(seconds, 1e-6)
        self._gram = RETENTION * self._gram + np.outer(scaled, scaled)
        self._moments = RETENTION * self._moments + scaled
        self._steps += 1
        if self._steps % WARM_UP_STEPS == 0:
            # The ridge keeps it solvable when all steps are alike.
            ridged = self._gram + 1e-4 * np.diag(self._gram.diagonal() + 1)
            fixed, self._per_token, self._per_row = np.linalg.solve(ridged, self._moments).clip(0).tolist()
            self._fixed = max(fixed, self._per_token + self._per_row)

    def may_pay(self, sequences: int) -> bool:
        """Whether even a sure guess would save more than it costs the host to make."""
        return self._fixed > GUESS_SECONDS * sequences

    def choose_overlap(self, passes_saved: float, sequences: int) -> Overlap:
        """By the device's time that each wastes while all sequences get as far as one drafted step goes."""
        waste = {
            Overlap.NONE: HOST_STEP_SECONDS + HOST_SEQUENCE_SECONDS * sequences,
            Overlap.AHEAD: passes_saved * self._fixed,
            Overlap.HALVES: self._fixed,
        }
        return min(waste, key=waste.__getitem__)

    def pays(self, chance: float, tokens: int, sequences: int) -> bool:
        """Whether to feed a guess and its forced run, `tokens` in all, in a batch of `sequences`.

        A right guess saves its sequence's share of one pass: its tokens had to be computed anyway. It
        saves less where guesses are doubtful, since the next miss would soon have ended the pass.
        """
        wasted = self._per_token * tokens + self._per_row
        return chance**1.5 * self._fixed / sequences > (1 - chance) * wasted
