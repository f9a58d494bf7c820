"""The common form of quantized weights before they are packed for kernels: codes, and their scales."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Factors:
    """The scales or minimums of a quantized matrix's groups: `coarse`, times `fine` if there is one."""

    coarse: np.ndarray
    """A quantized matrix's block scales or minimums, [outputs, spans]: floats, or a uint8 exponent."""
    fine: np.ndarray | None = None
    """The int8 sub-block scales or minimums of a K-quant matrix, [outputs, groups]."""
    span: int | None = None
    """How many of a quantized matrix's inputs share a block scale, if the last block is short."""


@dataclass(frozen=True)
class Codes:
    """Rows of a quantized matrix, as a code for each weight.

    A weight is `scale * (level - zero) - minimum`. Its level is its code, or that entry of `table`.
    """

    format: str
    """The name of the weights' quantization format in the CPU kernels' `linear_api.h`."""
    values: np.ndarray
    """The weights' codes, of shape [outputs, inputs], with at least a byte for each."""
    scales: Factors | None = None
    minimums: Factors | None = None
    zero: int = 0
    table: tuple[int, ...] = ()
