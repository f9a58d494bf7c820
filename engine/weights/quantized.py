"""Quantized matrices as plain data. Each is [outputs, inputs], and `matrix[rows]` keeps it quantized."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import gguf
import torch
from torch import Tensor

Rows: TypeAlias = slice | Tensor
ALL_ROWS = slice(None)
SLICE_WEIGHTS = 1 << 17
"""How many weights are dequantized at once: as many as stay in the processor's cache in fp32."""
FP4_LEVELS = [sign * magnitude for sign in (1, -1) for magnitude in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)]
"""The values of the E2M1 format, by their codes."""


class QuantizedMatrix(ABC):
    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @abstractmethod
    def __getitem__(self, rows: Rows) -> "Matrix": ...

    @abstractmethod
    def dequantize(self, rows: Rows = ALL_ROWS) -> Tensor:
        """Returns some rows of the quantized matrix as their exact values in fp32."""


Matrix: TypeAlias = Tensor | QuantizedMatrix


def slice_rows(inputs: int) -> int:
    return max(1, SLICE_WEIGHTS // inputs)


def dense(matrix: Matrix) -> Tensor:
    """Returns a matrix as a tensor, dequantizing it to fp32 if it is quantized."""
    return matrix if isinstance(matrix, Tensor) else matrix.dequantize()


def dequantize(matrix: Matrix, rows: Rows = ALL_ROWS) -> Tensor:
    """Returns some rows of a weight matrix in fp32, whether or not it is quantized."""
    return matrix[rows].float() if isinstance(matrix, Tensor) else matrix.dequantize(rows)


@dataclass(frozen=True, eq=False)
class GgmlMatrix(QuantizedMatrix):
    """ggml's blocks as a GGUF file holds them. MXFP4 from safetensors takes this form too."""

    blocks: Tensor
    """The quantized blocks, as uint8 of shape [outputs, bytes of a row]."""
    type: gguf.GGMLQuantizationType

    @property
    def shape(self) -> tuple[int, int]:
        weights, size = gguf.GGML_QUANT_SIZES[self.type]
        return len(self.blocks), self.blocks.shape[1] // size * weights

    def __getitem__(self, rows: Rows) -> Self:
        return replace(self, blocks=self.blocks[rows])

    def dequantize(self, rows: Rows = ALL_ROWS) -> Tensor:
        blocks, inputs = self.blocks[rows].cpu(), self.shape[1]
        values, step = torch.empty(len(blocks), inputs), slice_rows(inputs)
        for source, target in zip(blocks.split(step), values.split(step), strict=True):
            # As one long row, since the package has a cost for every 16 rows.
            target.view(-1).numpy()[:] = gguf.dequantize(source.flatten().numpy(), self.type)
        return values


@dataclass(frozen=True, eq=False)
class IntegerMatrix(QuantizedMatrix):
    """A matrix of integers, where a weight is its group's `scale * (value - zero)`."""

    values: Tensor
    """The quantized values, each below `2**bits`, as uint8 of shape [outputs, inputs]."""
    scales: Tensor
    """The scale of each group, as fp32 of shape [outputs, groups]. The last group may be short."""
    zeros: Tensor
    """The zero point of each group, as int16 of shape [outputs, groups]."""
    group_size: int
    bits: int

    def __post_init__(self) -> None:
        groups = -(-self.shape[1] // self.group_size)
        if not self.scales.shape == self.zeros.shape == (self.shape[0], groups):
            raise ValueError(f"{list(self.scales.shape)} scales and {list(self.zeros.shape)} zero points")

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.values.shape[1]

    def __getitem__(self, rows: Rows) -> Self:
        return replace(self, values=self.values[rows], scales=self.scales[rows], zeros=self.zeros[rows])

    def dequantize(self, rows: Rows = ALL_ROWS) -> Tensor:
        zeros, scales = (_spread(t[rows], self.group_size, self.shape[1]) for t in (self.zeros, self.scales))
        return self.values[rows].float().sub_(zeros).mul_(scales)


@dataclass(frozen=True, eq=False)
class Float8Matrix(QuantizedMatrix):
    """An FP8 matrix, where a weight is `scale * value`. Its scales are always given for each row."""

    values: Tensor
    """The weights in one of torch's float8 types, of shape [outputs, inputs]."""
    scales: Tensor
    """The scale of each group, as fp32 of shape [outputs, groups]. The last group may be short."""
    group_size: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.values.shape[1]

    def __getitem__(self, rows: Rows) -> Self:
        return replace(self, values=self.values[rows], scales=self.scales[rows])

    def dequantize(self, rows: Rows = ALL_ROWS) -> Tensor:
        return self.values[rows].float().mul_(_spread(self.scales[rows], self.group_size, self.shape[1]))


@dataclass(frozen=True, eq=False)
class PermutedMatrix(QuantizedMatrix):
    """A matrix whose groups cover its inputs in another order: `x @ self.T == x[:, inputs] @ stored.T`."""

    stored: QuantizedMatrix
    inputs: Tensor
    """For each stored column of a reordered matrix, the index of the input that it multiplies."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.stored.shape

    def __getitem__(self, rows: Rows) -> Self:
        return replace(self, stored=self.stored[rows])  # type: ignore[arg-type]

    def dequantize(self, rows: Rows = ALL_ROWS) -> Tensor:
        return self.stored.dequantize(rows).index_select(1, self.inputs.argsort())


@dataclass(frozen=True, eq=False)
class ConcatenatedMatrix(QuantizedMatrix):
    """Matrices that are stored apart and form one parameter, such as an expert's gate and up projections."""

    parts: tuple[Matrix, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]

    def __getitem__(self, rows: Rows) -> Matrix:
        """Returns some rows of a concatenated matrix. If all lie in one part, they keep its quantization."""
        indices = torch.arange(self.shape[0])[rows]
        starts = torch.tensor([0, *(part.shape[0] for part in self.parts)]).cumsum(0)
        owners, counts = (torch.bucketize(indices, starts, right=True) - 1).unique_consecutive(
            return_counts=True
        )
        runs = zip(owners.tolist(), indices.split(counts.tolist()), strict=True)
        return concatenate([self.parts[owner][run - starts[owner]] for owner, run in runs])

    def dequantize(self, rows: Rows = ALL_ROWS) -> Tensor:
        chosen = self[rows]
        parts = chosen.parts if isinstance(chosen, ConcatenatedMatrix) else [chosen]
        return torch.cat([dequantize(part).cpu() for part in parts])


def concatenate(parts: Sequence[Matrix]) -> Matrix:
    """Concatenates weight matrices by rows. If their quantization differs, the result wraps the parts."""
    if len(parts) == 1:
        return parts[0]
    if len(dense := [part for part in parts if isinstance(part, Tensor)]) == len(parts):
        return torch.cat([part.cpu() for part in dense])
    first = parts[0]
    if not isinstance(first, GgmlMatrix | IntegerMatrix | Float8Matrix) or len(set(map(_format, parts))) > 1:
        return ConcatenatedMatrix(tuple(parts))
    by_row = [name for name, value in vars(first).items() if isinstance(value, Tensor)]
    joined: dict[str, Any] = {name: torch.cat([getattr(part, name) for part in parts]) for name in by_row}
    return replace(first, **joined)


def interleave(even: Matrix, odd: Matrix) -> Matrix:
    """Joins two matrices into one whose rows alternate between them.

    Parts of different formats are dequantized.
    """
    joined = concatenate([even, odd])
    order = torch.arange(joined.shape[0]).view(2, -1).T.flatten()
    return (joined.dequantize() if isinstance(joined, ConcatenatedMatrix) else joined)[order]


def _format(matrix: Matrix) -> tuple[object, ...]:
    return type(matrix), *(each.dtype if isinstance(each, Tensor) else each for each in vars(matrix).values())


def _spread(by_group: Tensor, group_size: int, inputs: int) -> Tensor:
    return by_group.repeat_interleave(group_size, 1)[:, :inputs]
