"""A weight parameter that stays quantized inside transformers' own modules."""

from collections import Counter
from typing import Self

from torch import Tensor, nn

from formwork.engine.gpu.packed.matrix import PackedMatrix
from formwork.engine.gpu.packed.products import dequantize, multiply
from formwork.engine.weights.virtual import VirtualWeight


class PackedWeight(VirtualWeight):
    matrix: PackedMatrix

    def __new__(cls, matrix: PackedMatrix, like: Tensor, transposed: bool = False) -> Self:
        weight = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=matrix.codes.device)
        weight.matrix, weight.transposed = matrix, transposed
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({self.matrix.format}, {list(self.shape)})"

    def _linear(self, states: Tensor, bias: Tensor | None = None) -> Tensor:
        output = multiply(states.reshape(-1, states.shape[-1]), self.matrix, bias)
        return output.view(*states.shape[:-1], len(self.matrix))

    def _rows(self, rows: Tensor) -> Tensor:
        return dequantize(self.matrix, self.dtype, rows)

    def _expert(self, index: int) -> Tensor:
        outputs = len(self.matrix) // self.shape[0]
        return dequantize(self.matrix[index * outputs : (index + 1) * outputs], self.dtype)

    def _whole(self) -> Tensor:
        weights = dequantize(self.matrix, self.dtype).view(*self.shape[:-2], -1, self.matrix.inputs)
        return weights.mT if self.transposed else weights


def describe_weights(model: nn.Module) -> str:
    """Names the format of most of a model's weights, such as "4-bit" or "bfloat16"."""
    counts: Counter[str] = Counter()
    for weight in model.parameters():
        form = weight.matrix.format if isinstance(weight, PackedWeight) else None
        name = str(form) if form and form.kind != "plain" else str(weight.dtype).removeprefix("torch.")
        counts[name] += weight.numel()
    return counts.most_common(1)[0][0]
