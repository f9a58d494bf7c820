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
    """The model is picked only if there is time for so many steps, or for all that it would take."""


USUAL = Base(DEFAULT_MODEL, 352e6, 100)
BASES = (
    Base("HuggingFaceTB/SmolLM2-1.7B-Instruct", 1711e6, math.inf),
    USUAL,
    Base("HuggingFaceTB/SmolLM2-135M-Instruct", 135e6, 0),
)
"""The base models, in order of preference."""
_WANTED_ROWS = 1600
_EPOCHS = 3, 12
_RUNGS_TO_DOUBLE = 12
"""How many step counts a plan can have within a factor of 2. With few, timing noise seldom changes a plan."""
_CHECKING_SECONDS = 25
"""The time for starting an engine and writing the report."""
_CHECKING_COST = 0.45
"""The engine's time for a token, as a share of the time to train on it."""
_SLACK = 0.95


class Plan(BaseModel):
    """The base model and the length of a training run."""

    model: str
    steps: int
    wanted_steps: int
    """The number of steps with time enough."""
    seconds: float
    """The time for training."""


def wanted_steps(batches: Batches) -> int:
    epochs = round(_WANTED_ROWS / (batches.epoch_steps * batches.size))
    return batches.epoch_steps * min(max(epochs, _EPOCHS[0]), _EPOCHS[1])


def plan_for(model: str, batches: Batches, speed: float, seconds: float, checked_rows: int) -> Plan:
    """Plans a run at `speed` tokens a second. `seconds` must also cover extracting `checked_rows`."""
    checking = _CHECKING_SECONDS + _CHECKING_COST * checked_rows * batches.document_tokens / speed
    training = max(seconds - checking, seconds / 2, 1)
    fitting = max(_SLACK * training * speed / (batches.size * batches.row_tokens), 1)
    rung = 2 ** (math.floor(math.log2(fitting) * _RUNGS_TO_DOUBLE) / _RUNGS_TO_DOUBLE)
    wanted = wanted_steps(batches)
    return Plan(
        model=model, steps=wanted if fitting >= wanted else round(rung), wanted_steps=wanted, seconds=training
    )


def best_base(batches: Batches, speed: float, seconds: float, checked_rows: int) -> str:
    """The first of the base models that there is time for. `batches` and `speed` are the usual one's."""

    def fits(base: Base) -> bool:
        plan = plan_for(base.name, batches, speed * USUAL.parameters / base.parameters, seconds, checked_rows)
        return plan.steps >= min(plan.wanted_steps, base.least_steps)

    return next(filter(fits, BASES)).name
