"""The form that every weight takes on its way to a packer: a code for each weight, and their scales."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Factors:
    """A number for each group of a row's weights: `coarse`, times `fine` if there is one."""

    coarse: np.ndarray
    """[outputs, spans], of float32, float16, or uint8 for the exponent bits of a float32."""
    fine: np.ndarray | None = None
    """[outputs, groups], of int8."""
    span: int | None = None
    """The inputs that share a coarse factor, if the last span is short."""


@dataclass(frozen=True)
class Codes:
    """A weight is `scale * (level - zero) - minimum`. Its level is its code, or that entry of `table`."""

    format: str
    """The name of one of the formats in `cpu/kernels/linear_api.h`."""
    values: np.ndarray
    """[outputs, inputs], with at least a byte for each code."""
    scales: Factors | None = None
    minimums: Factors | None = None
    zero: int = 0
    table: tuple[int, ...] = ()
