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
    """A struct of `model.h`. A field is a number, an array of floats, a part of the plan or a list of parts.

    A part that stands in several places is one struct. Fields that are left out are zero.
    """

    struct: str
    fields: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Linear:
    """A projection in the plan: some outputs of one of the checkpoint's matrices."""

    weight: str
    expert: int | None
    outputs: slice
    bias: np.ndarray | None
    least: Precision
    """The lowest precision that the matrix may be rounded to."""


@dataclass(frozen=True, eq=False)
class PagedCache:
    """One layer's share of the window's pool of blocks, or of the main one."""

    window: int | None
    token_bytes: int


class Table(NamedTuple):
    """An embedding table that stays in the checkpoint's file, since no matrix product reads it."""

    weight: str
    scale: float
    image_token: int = 0
    """The row of an embedding table that stands for an image's tokens."""


class Plan(NamedTuple):
    model: Node
    row_floats: int
    """The most floats that one row needs in any buffer of the workspace."""
    embeddings: Table | None
    """The token embeddings' table, or None if the kernels read them from the tied output head."""
    layer_inputs: Table | None
