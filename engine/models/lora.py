"""LoRA on transformers' layers, with an adapter of its own for each token of a pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import PreTrainedModel

from formwork.engine.models.context import forward_context
from formwork.engine.weights.lora import Adapter


@dataclass(frozen=True, eq=False)
class LowRankUpdate:
    """The forward hook that adds LoRA's update.

    All adapters' matrices are joined, and a token keeps only its own adapter's ranks. So no shape depends on
    which adapters a pass holds, and a CUDA graph can hold it.
    """

    down: Tensor
    up: Tensor
    owners: Tensor
    """The adapter that each of the joined LoRA ranks belongs to."""

    def __call__(self, _: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return self.add(inputs[0], output)

    def add(self, states: Tensor, output: Tensor) -> Tensor:
        context = forward_context.get(None)
        if context is None or context.adapters is None:
            return output
        ranks = linear(states, self.down).masked_fill(context.adapters[:, None] != self.owners, 0)
        return output + linear(ranks, self.up)


def attach_adapters(model: PreTrainedModel, adapters: Sequence[Adapter]) -> None:
    for name in {name for adapter in adapters for name in adapter.matrices}:
        matrices = {
            index: each.matrices[name] for index, each in enumerate(adapters) if name in each.matrices
        }
        down = torch.cat([matrix.a for matrix in matrices.values()]).to(model.device, model.dtype)
        up = torch.cat([matrix.b * matrix.scale for matrix in matrices.values()], 1).to(down)
        owners = [adapter for adapter, matrix in matrices.items() for _ in matrix.a]
        module = model.get_submodule(name.removesuffix(".weight"))
        module.low_rank_update = LowRankUpdate(down, up, torch.tensor(owners, device=model.device))
        module.register_forward_hook(module.low_rank_update)


def joined_update(projections: Sequence[Any]) -> LowRankUpdate | None:
    """The LoRA update for projections whose outputs are computed side by side, without their hooks."""
    updates = [getattr(each, "low_rank_update", None) for each in projections]
    if not (present := [update for update in updates if update]):
        return None
    ups = [
        update.up if update else present[0].up.new_empty(each.weight.shape[0], 0)
        for each, update in zip(projections, updates, strict=True)
    ]
    down, owners = torch.cat([each.down for each in present]), torch.cat([each.owners for each in present])
    return LowRankUpdate(down, torch.block_diag(*ups), owners)
