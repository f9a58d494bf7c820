"""Data types that describe the caches of sliding-window layers and of recurrent layers.

Full attention keeps every token's KV in the main pool of blocks, which `RunnerInfo` describes.
"""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class WindowSpec:
    """The cache of layers that look back a fixed distance: sliding attention, or a short convolution.

    They have a pool of their own, with the main pool's block size. A block is freed once it lies wholly
    behind the window. Its entry in a block table is then stale, and must not be read.
    """

    window: int
    """How many positions a token sees, its own included."""
    block_count: int


@dataclass(frozen=True)
class RecurrentSpec:
    """The cache of recurrent layers, which fold all tokens into a fixed-size state that can't be cut like KV.

    A slot holds the state of every such layer, the last inputs of its convolution included. A running
    sequence also has a ring, with those layers' inputs for tokens that may yet be taken back. Taking some
    back then costs a replay of the recurrence over the rest, and no matrix product.
    """

    slot_count: int
    ring_count: int
    ring_tokens: int
    """The length of a recurrent layer's ring buffer of inputs. Position `p` is at `p % ring_tokens`."""


class StatePlan(NamedTuple):
    """The instructions for reading and saving one sequence's recurrent state in one forward pass.

    1. Start from the slot `source`, which stands for the first `position` tokens.
    2. Replay the ring's inputs from `position` up to the segment's start.
    3. Go on over the segment's tokens, for their outputs.
    4. On the way, write each of `saves`. No other slot changes.
    5. Put in the ring the inputs of the segment's tokens from `keep_from` on, after step 2 has read it.

    A slot that one segment writes is not read or written by another in the same pass.
    """

    source: int | None
    """The slot of the recurrent state to start from. None is the state before any token."""
    position: int
    saves: tuple[tuple[int, int], ...]
    """The recurrent states to save in a pass, in order, each as (tokens covered, slot).

    One slot may be `source`.
    """
    ring: int
    keep_from: int
    """The first position whose inputs a recurrent layer stores in its ring buffer.

    It is at most `ring_tokens` before the segment's end.
    """
