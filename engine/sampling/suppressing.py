"""Support for a checkpoint's `suppress_tokens`: the tokens that must never be sampled."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from formwork.engine.gpu.transfer import upload
from formwork.engine.protocols import Masks, Sample, Sampler, SampleRow
from formwork.grammar.protocols import Bitmask

SUPPRESSED_LOGIT = -10_000.0
"""The logit of a suppressed token. It is finite, so that a constraint which allows nothing else is met."""


class SuppressingSampler:
    """Wraps a sampler so that it never picks the tokens of `suppress_tokens`.

    It writes to all rows at once, where `SampleRow.banned` costs the host time for each.
    """

    def __init__(self, sampler: Sampler, tokens: Sequence[int], device: torch.device) -> None:
        self._sampler, self._tokens = sampler, torch.tensor(tokens, device=device)

    @property
    def sampled(self) -> Tensor | None:
        return self._sampler.sampled

    def mask_buffer(self, rows: int) -> Bitmask:
        return self._sampler.mask_buffer(rows)

    @torch.inference_mode()
    def sample(
        self, logits: Tensor, rows: Sequence[SampleRow], masks: Masks | None
    ) -> Callable[[], list[Sample]]:
        """Samples with the listed tokens suppressed.

        A row with a fixed token keeps the model's own logprobs.
        """
        chosen = np.flatnonzero([row.fixed is None for row in rows])
        if len(chosen) == len(rows):
            logits.index_fill_(1, self._tokens, SUPPRESSED_LOGIT)
        elif len(chosen):
            places = upload(chosen, logits.device)[:, None], self._tokens
            logits.index_put_(places, logits.new_full((), SUPPRESSED_LOGIT))
        return self._sampler.sample(logits, rows, masks)
