"""The sampler in plain torch operations, for a device on which Triton's is not used."""

import torch
from torch import Tensor

from formwork.engine.sampling.device import DeviceSampler, mask_


class BatchedSampler(DeviceSampler):
    def _choose(self, logits: Tensor, bits: Tensor | None, settings: Tensor, truncates: bool) -> Tensor:
        mask_rows, scale, uniform, top_k, top_p, min_p = settings.split(1, dim=1)
        logits = mask_(logits.to(torch.float32, copy=True), bits, mask_rows[:, 0])
        peak, best = logits.max(1, keepdim=True)
        weights = ((logits - peak) * scale).exp_()
        if truncates:
            weights *= (logits >= _lowest_kept(logits, weights, top_k, top_p)) & (weights >= min_p)
        cdf = weights.cumsum(1)
        # A parallel sum need not rise steadily, so a token must be seen to have weight of its own.
        reached = (cdf > uniform * cdf[:, -1:]) & (weights > 0)
        found, drawn = reached.max(1, keepdim=True)
        return drawn.where(found & (scale > 0), best).where(peak.isfinite(), -1)[:, 0].int()


def _lowest_kept(logits: Tensor, weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Each row's smallest logit that passes top-k and then top-p."""
    ranked, order = logits.sort(1, descending=True)
    kth = ranked.gather(1, (top_k.long() - 1) % logits.shape[1])
    mass = (weights.gather(1, order) * (ranked >= kth)).cumsum(1)
    last = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True).clamp(max=logits.shape[1] - 1)
    return kth.where(top_p >= 1, ranked.gather(1, last).maximum(kth))
