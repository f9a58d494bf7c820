"""Tensor parallelism's hooks, which all-reduce the shards' outputs and gather their logits."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from formwork.engine.parallel.checkpoint import ShardedCheckpoint
from formwork.engine.parallel.group import Group


def join_ranks(shard: ShardedCheckpoint, group: Group, model: PreTrainedModel) -> ExitStack:
    """Adds the collectives to one tensor-parallel shard, and returns the hooks. Attach adapters first."""
    hooks = ExitStack()
    for name in shard.summed_modules:
        hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(_sum, group)))
    for name, module in shard.skeleton.named_modules():
        if isinstance(module, nn.Embedding):
            lookup = _Lookup(group, shard.whole.shapes[f"{name}.weight"][0], module.num_embeddings)
            hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(lookup.narrow))
            hooks.enter_context(model.get_submodule(name).register_forward_hook(lookup.complete))
    gather = partial(_gather_logits, group, shard.whole.config.vocab_size)
    hooks.enter_context(model.get_output_embeddings().register_forward_hook(gather))
    return hooks


def _sum(group: Group, _: nn.Module, __: Any, output: Tensor) -> Tensor:
    return group.sum(output)


def _gather_logits(group: Group, vocab_size: int, _: nn.Module, __: Any, logits: Tensor) -> Tensor:
    *parts, last = group.gather(logits)
    overlap = group.rank.count * logits.shape[-1] - vocab_size
    return torch.cat([*parts, last[..., overlap:]], -1)


class _Lookup:
    """Hooks for an embedding table that is split across the ranks.

    Each token's embedding comes from one rank, and the others add zeros to it.
    """

    def __init__(self, group: Group, whole: int, own: int) -> None:
        self._group, self._own = group, own
        self._first = group.rank.part(whole, own).start

    def narrow(self, _: nn.Module, arguments: tuple[Tensor]) -> Tensor:
        (tokens,) = arguments
        self._elsewhere = tokens // self._own != self._group.rank.number
        return (tokens - self._first).masked_fill(self._elsewhere, 0)

    def complete(self, _: nn.Module, __: Any, embeddings: Tensor) -> Tensor:
        return self._group.sum(embeddings.masked_fill(self._elsewhere[..., None], 0))
