"""A parameter with no storage of its own, which transformers' modules use like any other."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only


class VirtualWeight(Tensor):
    """A tensor with no storage, which stands in for a module's weight.

    A subclass gives products, rows and experts. Any other operation gets the whole, for that one call.
    """

    transposed: bool
    """Whether the weight stacks experts as [experts, inputs, outputs]."""
    _is_param = True

    def _linear(self, states: Tensor, bias: Tensor | None = None) -> Tensor:
        raise NotImplementedError

    def _rows(self, rows: Tensor) -> Tensor:
        raise NotImplementedError

    def _expert(self, index: int) -> Tensor:
        """Returns one expert's matrix, as [outputs, inputs]."""
        raise NotImplementedError

    def _whole(self) -> Tensor:
        raise NotImplementedError

    @classmethod
    def __torch_function__(cls, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.linear and not kwargs and isinstance(args[1], cls):
            states, weight, *bias = args
            return weight._linear(states, *bias)
        if function is functional.embedding:
            tokens, table = args
            return table._rows(tokens.contiguous().view(-1)).unflatten(0, tokens.shape)
        if function is Tensor.__getitem__ and args[0].ndim == 3 and _is_one_index(args[1]):
            expert = args[0]._expert(int(args[1]))
            return expert.T if args[0].transposed else expert
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls._whole, (args, kwargs or {}))
        return function(*args, **kwargs)


def _is_one_index(index: Any) -> bool:
    return isinstance(index, int) or (isinstance(index, Tensor) and index.ndim == 0)
