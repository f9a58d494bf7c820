"""The form of a matrix on the device. Plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

STEP = 128
"""Rows are padded to a multiple of this many inputs, and no group is longer."""


class Format(NamedTuple):
    """A weight is `scale * level - minimum`, with a scale and perhaps a minimum for each group of inputs."""

    kind: Literal["plain", "integer", "fp8", "fp4", "iq4"]
    """An integer's level is its code less half of the range. `iq4` is ggml's table. `plain` has no scales."""
    bits: int
    group: int = STEP

    def __str__(self) -> str:
        return self.kind.upper() if self.kind.startswith("fp") else f"{self.bits}-bit"


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    """[rows, inputs]. A stack of experts has the rows of each in turn."""

    format: Format
    inputs: int
    codes: Tensor
    """A row of bytes, low bits first. With 6 bits, all low nibbles come before all pairs of high bits."""
    scales: Tensor | None = None
    minimums: Tensor | None = None
    order: Tensor | None = None
    """The input that each stored column multiplies, where that is not its own."""

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice) -> Self:
        scales, minimums = (None if each is None else each[rows] for each in (self.scales, self.minimums))
        return replace(self, codes=self.codes[rows], scales=scales, minimums=minimums)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.codes, self.scales, self.minimums) if each is not None)

    def joins(self, other: "PackedMatrix") -> bool:
        if self.order is None or other.order is None:
            return self.format == other.format and self.order is other.order
        return self.format == other.format and torch.equal(self.order, other.order)


def join(parts: Sequence[PackedMatrix]) -> PackedMatrix:
    """The rows of all, which `joins` must allow."""
    if len(parts) == 1:
        return parts[0]
    joined = replace(parts[0], codes=torch.cat([part.codes for part in parts]))
    if scales := [part.scales for part in parts if part.scales is not None]:
        joined = replace(joined, scales=torch.cat(scales))
    if any(part.minimums is not None for part in parts):
        minimums = [
            torch.zeros_like(each) if part.minimums is None else part.minimums
            for part, each in zip(parts, scales, strict=True)
        ]
        joined = replace(joined, minimums=torch.cat(minimums))
    return joined
