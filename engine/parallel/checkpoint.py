"""One tensor-parallel rank's shard of a checkpoint, which loads like a narrower model."""

from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from formwork.engine.models.architecture import refuse
from formwork.engine.parallel.config import shard_config
from formwork.engine.parallel.cuts import Rank, joined_starts, take_columns, take_rows
from formwork.engine.weights.checkpoint import Checkpoint
from formwork.engine.weights.lazy import Experts, LazyCheckpoint, Reader
from formwork.engine.weights.lora import Adapter, LoraMatrix
from formwork.engine.weights.quantized import Matrix, dense
from formwork.engine.weights.skeleton import build_skeleton, holds_experts


class ShardedCheckpoint(LazyCheckpoint):
    """One tensor-parallel rank's part of a checkpoint.

    A weight is cut along the axis on which the narrower model's differs from the whole one's.
    """

    fingerprint = None

    def __init__(self, whole: Checkpoint, rank: Rank) -> None:
        self.whole, self.rank = whole, rank
        self.name, self.quantized = whole.name, whole.quantized
        if whole.trust_remote_code and getattr(whole.config, "auto_map", None):
            refuse(
                whole.config, "--tensor-parallel can't cut a model's own code, so drop --trust-remote-code"
            )
        self.config = self.outer_config = shard_config(whole.config, rank.count)

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.whole.tokenizer

    @property
    def generation_config(self) -> GenerationConfig:
        return self.whole.generation_config

    @property
    def skeleton(self) -> PreTrainedModel:
        return self._skeleton

    @cached_property
    def summed_modules(self) -> list[str]:
        """Returns the modules whose inputs are split across ranks, so that their outputs must be summed."""
        weights = [name for name in self.shapes if self._is_projection(name) and self._cuts_inputs(name)]
        return [name.rpartition(".")[0] for name in weights]

    def shard_adapter(self, adapter: Adapter) -> Adapter:
        def shard(name: str, update: LoraMatrix) -> LoraMatrix:
            if self._cuts_inputs(name):
                return replace(update, a=dense(self._cut(name, update.a)))
            return replace(update, b=dense(self._cut(name, update.b)))

        return replace(adapter, matrices={name: shard(name, each) for name, each in adapter.matrices.items()})

    def _find_weights(self) -> dict[str, Reader | Experts]:
        return {
            name: Experts(shape[0], partial(self._read, name))
            if len(shape) == 3 and self._is_projection(name)
            else partial(self._read, name)
            for name, shape in self.shapes.items()
            if name in self.whole
        }

    def _read(self, name: str, expert: int | None = None) -> Matrix:
        is_matrix = expert is not None or len(self.shapes[name]) == 2
        weight = self.whole.matrix(name, expert) if is_matrix else self.whole.tensor(name)
        module, _, attribute = name.rpartition(".")
        if attribute in ("bias", "down_proj_bias") and module in self.summed_modules and self.rank.number:
            return torch.zeros_like(dense(weight))  # The sum must hold it once.
        return weight if self.shapes[name] == self.whole.shapes[name] else self._cut(name, weight)

    def _cut(self, name: str, weight: Matrix) -> Matrix:
        whole, own = self._axes(name)
        if self._cuts_inputs(name):
            return take_columns(weight, self.rank.part(whole[1], own[1]))
        wholes, owns = (
            pairwise([*starts.get(name, [0]), shape[0]])
            for starts, shape in zip(self._joined_starts, (whole, own), strict=True)
        )
        runs = []
        for (first, end), (own_first, own_end) in zip(wholes, owns, strict=True):
            part = self.rank.part(end - first, own_end - own_first)
            runs.append(slice(first + part.start, first + part.stop))
        return take_rows(weight, runs)

    @cached_property
    def _joined_starts(self) -> list[dict[str, list[int]]]:
        """Returns where projections start in joined weights, in the whole model and in this shard."""
        return [joined_starts(model) for model in (build_skeleton(self.whole.config), self._skeleton)]

    def _axes(self, name: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Returns a weight's shape in the whole model and on this rank.

        For experts, it is the shape of one.
        """
        whole, own = self.whole.shapes[name], self.shapes[name]
        if len(own) == 3 and self._is_projection(name):
            return (whole[:0:-1], own[:0:-1]) if name in self._outline.transposed else (whole[1:], own[1:])
        return whole, own

    def _cuts_inputs(self, name: str) -> bool:
        whole, own = self._axes(name)
        return whole[1:] != own[1:]

    def _is_projection(self, name: str) -> bool:
        """Whether a parameter is the matrix of a projection, or those of a stack of experts."""
        module, axes = self._skeleton.get_submodule(name.rpartition(".")[0]), len(self.shapes[name])
        return (axes == 2 and isinstance(module, nn.Linear)) or (axes == 3 and holds_experts(module))
