"""The cost model of speculative decoding: how long a step takes, and so when a draft token pays."""

from dataclasses import dataclass

import numpy as np

REFIT_STEPS = 8
CELL_MEMORY = 32
"""Over how many recent steps the cost model averages the time of each size of step."""
FULL_WEIGHT_STEPS = 4
LARGEST_SURPRISE = 1.5
"""The factor at which an unusually slow or fast step's time is clipped, since it may have stalled."""
DRIFT_RATE = 0.1
NOISE = 0.1
"""The usual relative error of a step's time."""
USUAL_FIXED_SHARE = 1 / 8
"""The usual fixed cost of an engine step, as a share of a full step's. It holds until steps show more."""
GUESS_SECONDS = 25e-6
"""About how many seconds of CPU time it takes to predict one draft token."""
HOST_SEQUENCE_SECONDS = 60e-6
"""About how many seconds of CPU time one sequence takes between two passes."""


@dataclass(slots=True)
class Prices:
    """The seconds that a draft token saves if it is right, and that it costs to verify."""

    floor: float
    fixed: float
    """One sequence's share of a pass's fixed cost, as in `CostModel`."""
    per_token: float
    per_row: float
    free_tokens: float
    """How many more draft tokens a forward pass can take at no cost, while it waits on memory."""

    @property
    def patience(self) -> float:
        """How many attempts to predict a draft token cost as much time as one right guess saves."""
        return self._saving(self.per_token + self.per_row) / GUESS_SECONDS

    def pays(self, chance: float, tokens: int) -> bool:
        """Whether `tokens` draft tokens, which are right with this chance, are worth their place in a pass.

        A right guess saves what a pass of those tokens would have taken, and only a long run fills a pass.
        It saves less where guesses are doubtful, since the next miss would soon have ended the pass.
        """
        work = self.per_token * tokens + self.per_row
        paid = tokens - self.free_tokens if self.free_tokens > 0 else tokens
        cost = self.per_token * paid + self.per_row if paid > 0 else GUESS_SECONDS + self.per_row / 8
        return chance * (chance * self._saving(work) + work) > cost

    def _saving(self, work: float) -> float:
        return max(self.floor - work, self.fixed) + HOST_SEQUENCE_SECONDS


@dataclass(slots=True)
class _Cell:
    """The mean duration of the engine's steps of about one size, in tokens and logit rows."""

    tokens: float
    rows: float
    seconds: float
    steps: int = 1


class CostModel:
    """Models a step's seconds as max(floor, fixed + per_token * tokens + per_row * logit rows).

    The floor is the time that the weights take to be read. Each size of step counts once in the fit, however
    many had it lately, so a run of like steps can't tilt the line. A change in the machine's speed, which
    affects all sizes, is followed apart.
    """

    def __init__(self, step_tokens: int) -> None:
        self._caution = NOISE * np.array([1 / (USUAL_FIXED_SHARE * step_tokens), 1e-3, 2])
        """The regularization of the linear fit of step times: how firmly each term is held near zero."""
        self.floor, self.fixed, self.per_token, self.per_row = 0.0, 4.0, 1.0, 0.0
        self._cells: dict[tuple[int, int], _Cell] = {}
        self._drift = 1.0
        """How many times longer steps take now than their recorded means."""
        self._steps = 0

    def observe(self, tokens: int, rows: int, seconds: float) -> None:
        seconds, size = max(seconds, 1e-6) / self._drift, ((tokens * tokens).bit_length(), rows.bit_length())
        if cell := self._cells.get(size):
            scale = cell.seconds / self.seconds(cell.tokens, cell.rows)
            usual = scale * self.seconds(tokens, rows)
            surprise = min(max(seconds / usual, 1 / LARGEST_SURPRISE), LARGEST_SURPRISE)
            if cell.steps >= FULL_WEIGHT_STEPS:
                self._drift *= surprise**DRIFT_RATE
            if cell.steps == 1 and seconds < usual / LARGEST_SURPRISE:
                self._cells[size] = _Cell(tokens, rows, seconds)  # The first had stalled.
            else:
                cell.steps += 1
                rate = 1 / min(cell.steps, CELL_MEMORY)
                cell.tokens += rate * (tokens - cell.tokens)
                cell.rows += rate * (rows - cell.rows)
                cell.seconds = scale * surprise**rate * self.seconds(cell.tokens, cell.rows)
        else:
            self._cells[size] = _Cell(tokens, rows, seconds)
        self._steps += 1
        if self._steps % REFIT_STEPS == 0:
            self._fit()

    def prices(self, tokens: int, rows: int, sequences: int) -> Prices | None:
        """Returns what draft tokens save and cost in a pass of this size. None if none can pay."""
        if self._overhead(sequences) <= GUESS_SECONDS * sequences:
            return None
        per_token, per_row = self.per_token, self.per_row + GUESS_SECONDS
        spare = (self.floor - self._line(tokens, rows)) / (self.per_token + self.per_row)
        return Prices(self.floor / sequences, self.fixed / sequences, per_token, per_row, spare)

    def seconds(self, tokens: float, rows: float) -> float:
        """Predicts the time of a pass of so many tokens and logit rows."""
        return max(self.floor, self._line(tokens, rows))

    def _line(self, tokens: float, rows: float) -> float:
        return self.fixed + self.per_token * tokens + self.per_row * rows

    def _overhead(self, sequences: int) -> float:
        """Returns the seconds that an extra forward pass costs beyond its tokens, at one a sequence."""
        return max(self.floor - (self.per_token + self.per_row) * sequences, self.fixed)

    def _fit(self) -> None:
        """Fits the model of step times: a floor for the smallest steps, and a line for the others."""
        for cell in self._cells.values():
            cell.seconds *= self._drift
        self._drift = 1.0
        cells = np.array(sorted((c.tokens, c.rows, c.seconds, c.steps) for c in self._cells.values()))
        weights = np.minimum(cells[:, 3], FULL_WEIGHT_STEPS)
        # Divided by the time, so that it is the relative error that counts.
        terms = np.c_[np.ones(len(cells)), cells[:, :2]] / cells[:, 2:3]
        weighted = terms * weights[:, None]
        grams = np.cumsum((weighted[:, :, None] * terms[:, None, :])[::-1], 0)[::-1]
        moments = np.cumsum(weighted[::-1], 0)[::-1]
        count = max(len(cells) - 3, 1)
        grams, moments = grams[:count], moments[:count]
        # While all steps are alike, their time is put down to their tokens, which makes for cautious drafts.
        ridge = np.diag(self._caution * terms[:, 1].max()) ** 2
        lines = np.linalg.solve(grams + ridge, moments[:, :, None])[:, :, 0].clip(1e-9)
        floors = np.r_[0, np.cumsum(weighted[:, 0]) / np.cumsum(weighted[:, 0] * terms[:, 0])][:count]
        ratios = np.maximum(lines @ terms.T, floors[:, None] * terms[:, 0])
        # A floor must earn its place, or noise would make one.
        best = ((ratios - 1) ** 2 @ weights + 4 * NOISE**2 * (floors > 0)).argmin()
        self.floor, (fixed, self.per_token, self.per_row) = float(floors[best]), lines[best].tolist()
        self.fixed = max(fixed, (self.per_token + self.per_row) / 2)
