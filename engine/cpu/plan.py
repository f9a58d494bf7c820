"""A model for the fused kernels as plain data: `lower.py` writes it, and `builder.py` makes C structs of it.

A plan names the checkpoint's matrices, and holds all smaller weights. So a start that has one needs no
model from transformers, whose code takes longer to import than all else takes to load.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from formwork.engine.cpu.packed.readers import Precision


@dataclass(frozen=True, eq=False)
class Node:
    """The description of one C struct of the CPU kernels' model, as `model.h` declares it.

    A field is a number, an array of floats, a part of the plan or a list of parts. A part that stands in
    several places is one struct. Fields that are left out are zero.
    """

    struct: str
    fields: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Linear:
    """A linear projection for the CPU kernels: a range of output rows of one checkpoint matrix."""

    weight: str
    expert: int | None
    outputs: slice
    bias: np.ndarray | None
    least: Precision
    """The lowest precision that this weight matrix may be quantized to."""


@dataclass(frozen=True, eq=False)
class PagedCache:
    """The description of one layer's paged KV cache: its window, and its bytes for each token."""

    window: int | None
    token_bytes: int


class Table(NamedTuple):
    """An embedding table that is looked up in the checkpoint's file, and not packed into memory."""

    weight: str
    scale: float
    image_token: int = 0
    """The row of an embedding table that is looked up for an image's tokens."""


class Plan(NamedTuple):
    model: Node
    row_floats: int
    """The most floats that one token needs in any of the CPU kernels' scratch buffers."""
    embeddings: Table | None
    """The token embeddings' table, or None if the kernels read them from the tied output head."""
    layer_inputs: Table | None
