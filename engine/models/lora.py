"""LoRA on the stock layers, with an adapter of its own for each token of a pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import PreTrainedModel

from formwork.engine.models.context import forward_context
from formwork.engine.weights.lora import Adapter, LoraMatrix


class _LowRankUpdate:
    """A forward hook. All adapters' matrices are joined, and a token keeps only its own adapter's ranks.

    So no shape depends on which adapters a pass holds, and a CUDA graph can hold it.
    """

    def __init__(self, matrices: dict[int, LoraMatrix], dtype: torch.dtype, device: torch.device) -> None:
        self._down = torch.cat([matrix.a for matrix in matrices.values()]).to(device, dtype)
        self._up = torch.cat([matrix.b * matrix.scale for matrix in matrices.values()], 1).to(device, dtype)
        owners = [adapter for adapter, matrix in matrices.items() for _ in matrix.a]
        self._owners = torch.tensor(owners, device=device)

    def __call__(self, _: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        context = forward_context.get(None)
        if context is None or context.adapters is None:
            return output
        ranks = linear(inputs[0], self._down).masked_fill(context.adapters[:, None] != self._owners, 0)
        return output + linear(ranks, self._up)


def attach_adapters(model: PreTrainedModel, adapters: Sequence[Adapter]) -> None:
    for name in {name for adapter in adapters for name in adapter.matrices}:
        matrices = {
            index: each.matrices[name] for index, each in enumerate(adapters) if name in each.matrices
        }
        update = _LowRankUpdate(matrices, model.dtype, model.device)
        model.get_submodule(name.removesuffix(".weight")).register_forward_hook(update)
