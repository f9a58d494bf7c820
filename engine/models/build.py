"""The former place of `build_runner`, for a model in memory."""

from typing import Any

from transformers import PreTrainedModel

from formwork.engine import loading
from formwork.engine.protocols import Runner
from formwork.engine.weights.memory import MemoryCheckpoint


def build_runner(model: PreTrainedModel, *arguments: Any) -> Runner:
    return loading.build_runner(MemoryCheckpoint(model), *arguments)
