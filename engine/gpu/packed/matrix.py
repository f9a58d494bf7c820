"""Data types for a quantized weight matrix as the GPU kernels store it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

STEP = 128
"""The multiple to which a quantized matrix's input width is padded. No group is longer."""
FP4_PLACES = ((15, 6), (12, 3), (13, 0), (14, 9))
"""The bit positions of the sign and the magnitude of each of the four FP4 codes in half a word.

The first two need just a shift and a mask to become bfloat16 numbers.
"""


class Format(NamedTuple):
    """A quantization format: a weight is its group's `scale * level + offset`."""

    kind: Literal["plain", "integer", "fp8", "fp4", "iq4"]
    """The kind of number in which a quantized matrix stores each weight.

    An integer's level is its code less half the range, `iq4` is ggml's table, and `plain` has no scales.
    """
    bits: int
    group: int = STEP

    def __str__(self) -> str:
        return self.kind.upper() if self.kind.startswith("fp") else f"{self.bits}-bit"


class Fp8Scales(NamedTuple):
    """An FP8 matrix's scales in float32, in one of the two forms that `torch._scaled_mm` takes."""

    values: Tensor
    """An FP8 matrix's scales, of shape (rows, 1) or (rows / 128, inputs / 128)."""
    height: int
    """How many rows of an FP8 weight matrix share a scale: 1 or 128."""

    def of_rows(self, start: int, stop: int) -> "Fp8Scales | None":
        """Returns an FP8 matrix's scales for a range of its rows.

        None if the range cuts through a block, or is not aligned to 16 rows.
        """
        if start % max(self.height, 16) or stop % max(self.height, 16):
            return None
        return self._replace(values=self.values[start // self.height : stop // self.height])


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    """A quantized matrix on the GPU, of shape (rows, inputs).

    A stack of experts has each one's rows in turn.
    """

    format: Format
    inputs: int
    codes: Tensor
    """The weights' codes, as bytes for each row. `packing.py` gives the order of codes under 8 bits."""
    factors: Tensor | None = None
    """Each group's scale and perhaps its offset, of shape (rows, groups, 1 or 2)."""
    exponent: int = 0
    """The power of two by which a quantized matrix's stored scales are larger than the true ones.

    See `pairs.scale_exponent`.
    """
    order: Tensor | None = None
    """The input that each column of a quantized matrix multiplies, if the columns are reordered."""
    fp8_scales: Fp8Scales | None = None
    """The scales for the card's FP8 tensor cores, if products with many tokens may run on them."""

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice) -> Self:
        return replace(
            self,
            codes=self.codes[rows],
            factors=None if self.factors is None else self.factors[rows],
            fp8_scales=self.fp8_scales and self.fp8_scales.of_rows(*rows.indices(len(self))[:2]),
        )

    @property
    def nbytes(self) -> int:
        scales = self.fp8_scales and self.fp8_scales.values
        return sum(each.nbytes for each in (self.codes, self.factors, scales) if each is not None)

    def joins(self, other: "PackedMatrix") -> bool:
        if self.order is None or other.order is None:
            return self.format == other.format and self.order is other.order
        return self.format == other.format and torch.equal(self.order, other.order)


def join(parts: Sequence[PackedMatrix]) -> PackedMatrix:
    """Concatenates quantized matrices by rows. Their formats must agree, as `joins` tells."""
    if len(parts) == 1:
        return parts[0]
    joined = replace(parts[0], codes=torch.cat([part.codes for part in parts]), fp8_scales=None)
    if factors := [part.factors for part in parts if part.factors is not None]:
        width = max(each.shape[2] for each in factors)
        joined = replace(
            joined, factors=torch.cat([pad(each, (0, width - each.shape[2])) for each in factors])
        )
    scales = [part.fp8_scales for part in parts if part.fp8_scales]
    if len(scales) == len(parts) and len({each.height for each in scales}) == 1:
        values = torch.cat([each.values for each in scales])
        joined = replace(joined, fp8_scales=scales[0]._replace(values=values))
    return joined
