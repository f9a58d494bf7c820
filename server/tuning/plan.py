"""Choosing the base model and the number of steps that fit the time."""

import math
from typing import NamedTuple

from pydantic import BaseModel

from formwork.engine.options import DEFAULT_MODEL
from formwork.server.tuning.batches import Batches


class Base(NamedTuple):
    name: str
    parameters: float


BASES = (
    Base("HuggingFaceTB/SmolLM2-135M-Instruct", 135e6),
    Base(DEFAULT_MODEL, 352e6),
    Base("HuggingFaceTB/SmolLM2-1.7B-Instruct", 1711e6),
)
"""From the smallest up. A larger one is chosen only if it has time for all its steps."""
_WANTED_ROWS = 2400
_EPOCHS = 4, 16
_RUNGS_TO_DOUBLE = 6
"""A number of steps that time limits is rounded down to a rung, so that noise seldom changes it."""
_CHECKING_SECONDS = 25
"""For starting an engine and writing the report."""
_CHECKING_COST = 0.3
"""Of reading a token with the engine, as a share of training on it."""
_SLACK = 0.95


class Plan(BaseModel):
    model: str
    steps: int
    wanted_steps: int
    """How many there would be with time enough."""
    seconds: float
    """The time for training."""


def wanted_steps(batches: Batches) -> int:
    epochs = round(_WANTED_ROWS / (batches.epoch_steps * batches.size))
    return batches.epoch_steps * min(max(epochs, _EPOCHS[0]), _EPOCHS[1])


def plan_for(model: str, batches: Batches, speed: float, seconds: float, checked_rows: int) -> Plan:
    """`speed` is in tokens a second. Within `seconds`, `checked_rows` must also be run through the result."""
    checking = _CHECKING_SECONDS + _CHECKING_COST * checked_rows * batches.row_tokens / speed
    training = max(seconds - checking, seconds / 2, 1)
    fitting = max(_SLACK * training * speed / (batches.size * batches.row_tokens), 1)
    rung = 2 ** (math.floor(math.log2(fitting) * _RUNGS_TO_DOUBLE) / _RUNGS_TO_DOUBLE)
    wanted = wanted_steps(batches)
    return Plan(
        model=model, steps=wanted if fitting >= wanted else round(rung), wanted_steps=wanted, seconds=training
    )


def largest_base(batches: Batches, speed: float, seconds: float, checked_rows: int) -> str:
    """`batches` and `speed` are those of the smallest."""
    for base in reversed(BASES[1:]):
        plan = plan_for(
            base.name, batches, speed * BASES[0].parameters / base.parameters, seconds, checked_rows
        )
        if plan.steps == plan.wanted_steps:
            return base.name
    return BASES[0].name
