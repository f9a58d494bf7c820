"""A parameter that stays in its checkpoint, and is read a slice at a time while it is used."""

from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from formwork.engine.weights.checkpoint import Checkpoint
from formwork.engine.weights.quantized import Matrix, dequantize, slice_rows
from formwork.engine.weights.virtual import VirtualWeight

MAPPED_SLICES = 512
"""How many slices of a weight are read before its file is mapped anew, to free the pages read."""


class StreamedWeight(VirtualWeight):
    """A weight that is read from its checkpoint while it is used, in fp32 on the CPU."""

    checkpoint: Checkpoint
    key: str
    """The weight's name in the checkpoint."""

    def __new__(cls, checkpoint: Checkpoint, key: str, shape: torch.Size, transposed: bool) -> Self:
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=torch.device("cpu"))
        weight.checkpoint, weight.key, weight.transposed = checkpoint, key, transposed
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StreamedWeight({self.key}, {list(self.shape)})"

    def matrix(self, expert: int | None = None) -> Matrix:
        return self.checkpoint.matrix(self.key, expert)

    def _linear(self, states: Tensor, bias: Tensor | None = None) -> Tensor:
        outputs, inputs = self.shape
        rows, products = slice_rows(inputs), []
        for index, start in enumerate(range(0, outputs, rows)):
            if index % MAPPED_SLICES == 0:
                matrix = self.matrix()
            products.append(functional.linear(states, dequantize(matrix, slice(start, start + rows))))
        result = torch.cat(products, -1)
        return result if bias is None else result + bias

    def _rows(self, rows: Tensor) -> Tensor:
        return dequantize(self.matrix(), rows)

    def _expert(self, index: int) -> Tensor:
        return dequantize(self.matrix(index))

    def _whole(self) -> Tensor:
        return self.checkpoint.tensor(self.key).float()
