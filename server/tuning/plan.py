"""Choosing the base model and the number of steps that fit the time."""

import math
from typing import NamedTuple

from pydantic import BaseModel

from formwork.engine.options import DEFAULT_MODEL
from formwork.server.tuning.batches import Batches


class Base(NamedTuple):
    """A model that `tune` may pick to train an adapter for."""

    name: str
    parameters: float
    least_steps: float
    """The fewest training steps for which this base model is picked, unless the run wants fewer."""


USUAL = Base(DEFAULT_MODEL, 352e6, 100)
BASES = (
    Base("HuggingFaceTB/SmolLM2-1.7B-Instruct", 1711e6, math.inf),
    USUAL,
    Base("HuggingFaceTB/SmolLM2-135M-Instruct", 135e6, 0),
)
"""The base models that `tune` picks among, in order of preference."""
_WANTED_ROWS = 1600
_EPOCHS = 3, 12
_RUNGS_TO_DOUBLE = 12
"""Planned step counts are rounded to this many values per doubling, so timing noise seldom changes them."""
_CHECKING_SECONDS = 25
"""The seconds that a tuning run reserves for starting an engine and writing its report."""
_CHECKING_COST = 0.45
"""The time that the engine takes to serve a token, as a share of the time that training takes for one."""
_SLACK = 0.95


class Plan(BaseModel):
    """The plan of a tuning run: its base model, its number of steps and its time."""

    model: str
    steps: int
    wanted_steps: int
    """The number of training steps that the run would take if time were no limit."""
    seconds: float
    """The seconds that the plan allows for training."""


def wanted_steps(batches: Batches) -> int:
    epochs = round(_WANTED_ROWS / (batches.epoch_steps * batches.size))
    return batches.epoch_steps * min(max(epochs, _EPOCHS[0]), _EPOCHS[1])


def plan_for(model: str, batches: Batches, speed: float, seconds: float, checked_rows: int) -> Plan:
    """Plans the training steps at `speed` tokens a second.

    `seconds` also covers evaluating `checked_rows`.
    """
    checking = _CHECKING_SECONDS + _CHECKING_COST * checked_rows * batches.document_tokens / speed
    training = max(seconds - checking, seconds / 2, 1)
    fitting = max(_SLACK * training * speed / (batches.size * batches.row_tokens), 1)
    rung = 2 ** (math.floor(math.log2(fitting) * _RUNGS_TO_DOUBLE) / _RUNGS_TO_DOUBLE)
    wanted = wanted_steps(batches)
    return Plan(
        model=model, steps=wanted if fitting >= wanted else round(rung), wanted_steps=wanted, seconds=training
    )


def best_base(batches: Batches, speed: float, seconds: float, checked_rows: int) -> str:
    """Picks the preferred base model that there is time to train. `batches` and `speed` are `USUAL`'s."""

    def fits(base: Base) -> bool:
        plan = plan_for(base.name, batches, speed * USUAL.parameters / base.parameters, seconds, checked_rows)
        return plan.steps >= min(plan.wanted_steps, base.least_steps)

    return next(filter(fits, BASES)).name
