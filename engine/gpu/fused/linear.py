"""Joins linear projections of the same input, such as Q, K and V, into one matrix product."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from formwork.engine.gpu.packed.matrix import PackedMatrix, join
from formwork.engine.gpu.packed.products import multiply, multiply_plain
from formwork.engine.gpu.packed.weight import PackedWeight
from formwork.engine.models.lora import joined_update

Linear = Callable[[Tensor], Tensor]


def joined(*projections: Any) -> Linear:
    """Joins projections of one input into one product, which gives their outputs side by side.

    Each keeps a view of its rows, so transformers' modules still work.
    """
    return projections[0] if len(projections) == 1 else _Joined(projections)


class _Joined:
    def __init__(self, projections: Sequence[Any]) -> None:
        runs = [
            [projections[0]]
        ]  # A GGUF file often has more bits for the values than for the queries and keys.
        for each in projections[1:]:
            if _joins(runs[-1][0], each):
                runs[-1].append(each)
            else:
                runs.append([each])
        self._products = [(_join_weights(run), _join_biases(run)) for run in runs]
        self._widths = [len(weight) for weight, _ in self._products]
        self._update = joined_update(projections)

    def __call__(self, states: Tensor) -> Tensor:
        (weight, bias), *others = self._products
        if isinstance(weight, Tensor) and not others:
            output = linear(states, weight, bias)  # Only so does cuBLAS add the bias in the same launch.
        elif isinstance(weight, PackedMatrix) and not others:
            output = multiply(states, weight, bias)
        else:
            output = states.new_empty(len(states), sum(self._widths))
            for (weight, bias), columns in zip(self._products, output.split(self._widths, 1), strict=True):
                if isinstance(weight, Tensor):
                    multiply_plain(states, weight, bias, columns)
                else:
                    multiply(states, weight, bias, columns)
        return self._update.add(states, output) if self._update else output


def _joins(one: Any, other: Any) -> bool:
    packed = [each.weight.matrix for each in (one, other) if isinstance(each.weight, PackedWeight)]
    same_form = not packed or (len(packed) == 2 and packed[0].joins(packed[1]))
    return same_form and (one.bias is None) == (other.bias is None)


def _join_weights(projections: Sequence[Any]) -> Tensor | PackedMatrix:
    weights = [each.weight for each in projections]
    whole = join([each.matrix for each in weights]) if isinstance(weights[0], PackedWeight) else None
    result, first = torch.cat(weights) if whole is None else whole, 0
    for each in projections:
        rows = result[first : first + each.weight.shape[0]]
        first += len(rows)
        if isinstance(rows, Tensor):
            each.weight = nn.Parameter(rows, requires_grad=False)
        else:
            each.weight.matrix = rows
    return result


def _join_biases(projections: Sequence[Any]) -> Tensor | None:
    return None if projections[0].bias is None else torch.cat([each.bias for each in projections])
