"""The sampler for logits on the CPU.

It takes one row at a time through numpy views of the tensor: a row stays in the cache, pays only for its own
settings, and wakes none of torch's threads.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from formwork.engine.events import Logprobs
from formwork.engine.gpu.transfer import MaskBuffer
from formwork.engine.protocols import Masks, Sample, SampleRow
from formwork.engine.sampling.adjust import adjust
from formwork.engine.sampling.rows import failure, legal_ids, logit_scale, row_mask
from formwork.grammar.protocols import Bitmask
from formwork.grammar.vocabulary.tokens import is_legal

Floats = NDArray[np.float32]

_CDF_BLOCK = 256
_MINUS_INF_BITS = np.float32(-np.inf).view(np.int32)
_BYTE_TO_WORDS = -(np.arange(256, dtype=np.int32)[:, None] >> np.arange(8, dtype=np.int32) & 1)
"""A table that expands each byte of a token bitmask to eight words: all ones if legal, or else zero."""


class HostSampler:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._masks = MaskBuffer(torch.device("cpu"), vocab_size)
        self._scratch = np.empty(-(-vocab_size // 32) * 32, np.float32)
        self._samples: list[Sample] = []

    @property
    def sampled(self) -> Tensor:
        return torch.tensor([sample.token for sample in self._samples], dtype=torch.int32)

    def mask_buffer(self, rows: int) -> Bitmask:
        return self._masks.rows(rows)

    @torch.inference_mode()
    def sample(
        self, logits: Tensor, rows: Sequence[SampleRow], masks: Masks | None
    ) -> Callable[[], list[Sample]]:
        values = adjust(logits.float(), rows).numpy()
        with np.errstate(over="ignore"):
            samples = [self._sample(values[i], row, row_mask(masks, i)) for i, row in enumerate(rows)]
        self._samples = samples
        return lambda: samples

    def _sample(self, logits: Floats, row: SampleRow, mask: Bitmask | None) -> Sample:
        unmasked = self._unmasked(logits) if row.measures_mask and mask is not None else None
        ids, values = self._candidates(logits, mask)
        best = int(values.argmax()) if len(values) else None  # A NaN counts as the largest.
        if best is None or not math.isfinite(peak := values[best]):
            return failure(row, mask, self._vocab_size)

        token = row.fixed
        if token is None:
            place = best if row.sampling.greedy else self._draw(values, peak, row)
            token = place if ids is None else int(ids[place])
        if row.sampling.logprobs is None:
            return Sample(token)

        log_total = math.log(self._weights(values, peak, 1).sum())
        legal = mask is None or is_legal(mask, token)
        chosen = float(logits[token] - peak) - log_total if legal else -math.inf
        top = tuple(
            (place if ids is None else int(ids[place]), float(values[place] - peak) - log_total)
            for place in self._best_first(values, row.sampling.logprobs)
        )
        if unmasked is None or mask is None:
            return Sample(token, Logprobs(chosen, top))
        favourite, favourite_logit, log_all = unmasked
        blocked = None if is_legal(mask, favourite) else (favourite, favourite_logit - log_all)
        return Sample(token, Logprobs(chosen, top, min(float(peak) + log_total - log_all, 0.0), blocked))

    def _unmasked(self, logits: Floats) -> tuple[int, float, float] | None:
        """Returns a row's best token, its logit and the log-sum-exp, unmasked. None if they are not finite.

        None if they are not finite.
        """
        best = int(logits.argmax())
        if not math.isfinite(peak := float(logits[best])):
            return None
        return best, peak, peak + math.log(self._weights(logits, peak, 1).sum())

    def _candidates(self, logits: Floats, mask: Bitmask | None) -> tuple[NDArray[np.intp] | None, Floats]:
        """Applies a token mask to logits. Returns the legal ids and logits if few, or else the whole row."""
        if mask is None:
            return None, logits
        if np.bitwise_count(mask.view(np.uint32)).sum() * 16 < self._vocab_size:
            ids = legal_ids(mask, self._vocab_size)
            return ids, logits[ids]
        keep = self._scratch.view(np.int32)
        _BYTE_TO_WORDS.take(mask.view(np.uint8), axis=0, out=keep.reshape(-1, 8), mode="clip")
        # A select without branches, which also overwrites a NaN.
        bits = logits.view(np.int32)
        bits ^= _MINUS_INF_BITS
        bits &= keep[: len(bits)]
        bits ^= _MINUS_INF_BITS
        return None, logits

    def _draw(self, values: Floats, peak: float, row: SampleRow) -> int:
        sampling = row.sampling
        places = None
        if 0 < sampling.top_k < len(values):
            places = self._largest(values, sampling.top_k)
            values = values[places]
        weights = self._weights(values, peak, logit_scale(sampling))
        if sampling.top_p < 1 or sampling.min_p > 0:
            kept = _nucleus(values, weights, sampling.top_p, sampling.min_p)
            places, weights = kept if places is None else places[kept], weights[kept]
        place = _invert_cdf(weights, row.uniform)
        return place if places is None else int(places[place])

    def _weights(self, values: Floats, peak: float, scale: float) -> Floats:
        """Returns the tokens' probabilities relative to the best one's.

        They are valid until the scratch is used again.
        """
        weights = np.subtract(values, peak, out=self._scratch[: len(values)])
        if scale != 1:
            weights *= scale
        return np.exp(weights, out=weights)

    def _largest(self, values: Floats, count: int) -> NDArray[np.intp]:
        """Returns the indexes of the `count` largest finite values and their ties, in ascending order."""
        ranked = self._scratch[: len(values)]
        ranked[:] = values
        ranked.partition(-count)
        return (values >= max(ranked[-count], np.finfo(np.float32).min)).nonzero()[0]

    def _best_first(self, values: Floats, count: int) -> list[int]:
        if count == 0:
            return []
        places = self._largest(values, min(count, len(values)))
        return places[np.argsort(-values[places], kind="stable")[:count]].tolist()


def _nucleus(values: Floats, weights: Floats, top_p: float, min_p: float) -> NDArray[np.intp]:
    """Returns the indexes of the tokens that top-p and min-p keep, in ascending order."""
    if top_p >= 1:
        return (weights >= min_p).nonzero()[0]
    total = float(weights.sum())
    # All the tokens below this floor together weigh less than top-p cuts off, so they need no sorting.
    floor = min((1 - top_p) * total / len(weights), 1)
    places = (weights >= max(floor, min_p)).nonzero()[0]
    mass = np.sort(weights[places])[::-1].cumsum(dtype=np.float64)
    count = min(int(mass.searchsorted(top_p * total)) + 1, len(places))
    # The cut is on logits, since a high temperature can round different logits to one weight.
    values = values[places]
    return places[values >= np.partition(values, -count)[-count]]


def _invert_cdf(weights: Floats, uniform: float) -> int:
    """Samples an index by inverse CDF, and never one of zero weight.

    A long row is narrowed to one block first: a running sum is slow.
    """
    blocked = len(weights) > 4 * _CDF_BLOCK
    masses = np.add.reduceat(weights, np.arange(0, len(weights), _CDF_BLOCK)) if blocked else weights
    cdf = masses.cumsum(dtype=np.float64)
    target = min(uniform * cdf[-1], math.nextafter(cdf[-1], 0))
    place = int(cdf.searchsorted(target, side="right"))
    if not blocked:
        return place
    start = place * _CDF_BLOCK
    within = (target - (cdf[place - 1] if place else 0)) / masses[place]
    return start + _invert_cdf(weights[start : start + _CDF_BLOCK], within)
