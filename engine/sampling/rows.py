"""Helpers that all samplers share, for a row's temperature, token mask and failure."""

import numpy as np
from numpy.typing import NDArray

from formwork.engine.protocols import BAD_LOGITS, NO_LEGAL_TOKEN, Masks, Sample, SampleRow
from formwork.engine.request import SamplingParams
from formwork.grammar.protocols import Bitmask
from formwork.grammar.vocabulary import tokens


def logit_scale(sampling: SamplingParams) -> float:
    """The inverse temperature, or 0 for a greedy row. Bounded, so that no product with it is NaN."""
    return 0.0 if sampling.greedy else min(max(1 / sampling.temperature, 1e-30), 1e30)


def row_mask(masks: Masks | None, index: int) -> Bitmask | None:
    return None if masks is None or masks.rows[index] < 0 else masks.bits[masks.rows[index]]


def legal_ids(mask: Bitmask, vocab_size: int) -> NDArray[np.intp]:
    """The token ids that a mask allows, in ascending order."""
    ids = tokens.legal_ids(mask)
    return ids[: ids.searchsorted(vocab_size)]


def failure(row: SampleRow, mask: Bitmask | None, vocab_size: int) -> Sample:
    """Returns the failed sample for a row whose best logit is not finite: no legal token, or bad logits."""
    legal = np.arange(vocab_size) if mask is None else legal_ids(mask, vocab_size)
    return Sample(NO_LEGAL_TOKEN if np.isin(legal, row.banned).all() else BAD_LOGITS)
