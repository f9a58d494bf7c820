"""A parameter that stays in its checkpoint, and is read a slice at a time while it is used."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from formwork.engine.weights.checkpoint import Checkpoint
from formwork.engine.weights.quantized import Matrix, dequantize, slice_rows

MAPPED_SLICES = 512
"""A larger matrix is opened anew after this many slices, which frees the pages that were read."""


class StreamedWeight(Tensor):
    """An fp32 CPU parameter with no storage. An operation that has no sliced form reads it whole."""

    checkpoint: Checkpoint
    key: str
    """Its name in the checkpoint."""
    transposed: bool
    """Whether it stacks experts as [experts, inputs, outputs]."""
    _is_param = True

    def __new__(cls, checkpoint: Checkpoint, key: str, shape: torch.Size, transposed: bool) -> Self:
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=torch.device("cpu"))
        weight.checkpoint, weight.key, weight.transposed = checkpoint, key, transposed
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StreamedWeight({self.key}, {list(self.shape)})"

    def matrix(self, expert: int | None = None) -> Matrix:
        return self.checkpoint.matrix(self.key, expert)

    @classmethod
    def __torch_function__(cls, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.linear and not kwargs and isinstance(args[1], cls):
            return _linear(*args)
        if function is functional.embedding:
            tokens, table = args
            return dequantize(table.matrix(), tokens.flatten()).unflatten(0, tokens.shape)
        if function is Tensor.__getitem__ and args[0].ndim == 3 and _is_one_index(args[1]):
            expert = dequantize(args[0].matrix(int(args[1])))
            return expert.T if args[0].transposed else expert
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(
            cls, lambda weight: weight.checkpoint.tensor(weight.key).float(), (args, kwargs or {})
        )
        return function(*args, **kwargs)


def _linear(states: Tensor, weight: StreamedWeight, bias: Tensor | None = None) -> Tensor:
    outputs, inputs = weight.shape
    rows, products = slice_rows(inputs), []
    for index, start in enumerate(range(0, outputs, rows)):
        if index % MAPPED_SLICES == 0:
            matrix = weight.matrix()
        products.append(functional.linear(states, dequantize(matrix, slice(start, start + rows))))
    result = torch.cat(products, -1)
    return result if bias is None else result + bias


def _is_one_index(index: Any) -> bool:
    return isinstance(index, int) or (isinstance(index, Tensor) and index.ndim == 0)
