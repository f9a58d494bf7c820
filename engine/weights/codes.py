"""The form that every weight takes on its way to a packer: a code for each weight, and their scales."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Factors:
    """The scales or minimums of a matrix's groups of weights: `coarse`, times `fine` if there is one."""

    coarse: np.ndarray
    """A matrix's coarse scales or minimums, [outputs, spans]: float32, float16, or a uint8 exponent."""
    fine: np.ndarray | None = None
    """The int8 multipliers of a quantized matrix's coarse scales or minimums, [outputs, groups]."""
    span: int | None = None
    """How many of a quantized matrix's inputs share a coarse scale, where the last span is short."""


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
