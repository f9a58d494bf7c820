"""A parameter that stays packed inside transformers' own modules."""

from collections import Counter
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from formwork.engine.gpu.packed.matrix import PackedMatrix
from formwork.engine.gpu.packed.products import multiply, widen


class PackedWeight(Tensor):
    """It has no storage of its own. An operation that has no packed form widens it for that one call."""

    matrix: PackedMatrix
    transposed: bool
    """Whether it stacks experts as [experts, inputs, outputs]."""
    _is_param = True

    def __new__(cls, matrix: PackedMatrix, like: Tensor, transposed: bool = False) -> Self:
        weight = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=matrix.codes.device)
        weight.matrix, weight.transposed = matrix, transposed
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({self.matrix.format}, {list(self.shape)})"

    @classmethod
    def __torch_function__(cls, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.linear and not kwargs and isinstance(args[1], cls):
            states, weight, *bias = args
            output = multiply(states.reshape(-1, states.shape[-1]), weight.matrix, *bias)
            return output.view(*states.shape[:-1], len(weight.matrix))
        if function is functional.embedding:
            tokens, table = args
            return widen(table.matrix, table.dtype, tokens.contiguous().view(-1)).unflatten(0, tokens.shape)
        if function is Tensor.__getitem__ and args[0].ndim == 3 and _is_one_index(args[1]):
            return args[0]._expert(int(args[1]))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls._whole, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _expert(self, index: int) -> Tensor:
        outputs = len(self.matrix) // self.shape[0]
        weights = widen(self.matrix[index * outputs : (index + 1) * outputs], self.dtype)
        return weights.T if self.transposed else weights

    def _whole(self) -> Tensor:
        weights = widen(self.matrix, self.dtype).view(*self.shape[:-2], -1, self.matrix.inputs)
        return weights.mT if self.transposed else weights


def describe_weights(model: nn.Module) -> str:
    """The form of most of them, such as "4-bit" or "bfloat16"."""
    counts: Counter[str] = Counter()
    for weight in model.parameters():
        form = weight.matrix.format if isinstance(weight, PackedWeight) else None
        name = str(form) if form and form.kind != "plain" else str(weight.dtype).removeprefix("torch.")
        counts[name] += weight.numel()
    return counts.most_common(1)[0][0]


def _is_one_index(index: Any) -> bool:
    return isinstance(index, int) or (isinstance(index, Tensor) and index.ndim == 0)
