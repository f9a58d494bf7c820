"""The form that every weight takes on its way to a packer: a code for each weight, and their scales."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Factors:
    """The scales or minimums of a matrix's groups of weights: `coarse`, times `fine` if there is one."""

    coarse: np.ndarray
    """The coarse factors, [outputs, spans], as float32, float16, or uint8 for a float32's exponent."""
    fine: np.ndarray | None = None
    """The fine factors that multiply the coarse ones, as int8 of shape [outputs, groups]."""
    span: int | None = None
    """How many inputs share a coarse factor, where the last span is short."""


@dataclass(frozen=True)
class Codes:
    """Quantized rows, as a code for each weight. A weight is `scale * (level - zero) - minimum`.

    Its level is its code, or that entry of `table`.
    """

    format: str
    """The name of one of the formats in `cpu/kernels/linear_api.h`."""
    values: np.ndarray
    """The weights' codes, of shape [outputs, inputs], with at least a byte for each."""
    scales: Factors | None = None
    minimums: Factors | None = None
    zero: int = 0
    table: tuple[int, ...] = ()
