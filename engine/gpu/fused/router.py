"""Fused MoE routing: the Triton kernel that chooses each token's experts, and the module that runs it."""

# Triton takes a parameter's annotation as an order to the compiler, so only constants have one.
# mypy: allow-untyped-defs, allow-incomplete-defs

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from formwork.engine.gpu.fused.linear import Linear


@dataclass
class Router:
    """A fused router, which chooses each token's experts. Its fields are those of `parts.Router`."""

    scores: Linear
    top_k: int
    renormalize: bool = True
    sigmoid: bool = False
    choice_bias: Tensor | None = None
    scale: float = 1.0
    expert_scales: Tensor | None = None

    def __call__(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each token's chosen experts and their weights, each of shape (tokens, top_k)."""
        logits = self.scores(states)
        tokens, experts = logits.shape
        choices = logits.new_empty((tokens, self.top_k), dtype=torch.int32)
        weights = torch.empty_like(choices, dtype=torch.float32)
        _route[tokens,](
            logits,
            self.choice_bias,
            self.expert_scales,
            float(self.scale),
            choices,
            weights,
            EXPERTS=experts,
            TOP_K=self.top_k,
            SIGMOID=self.sigmoid,
            RENORMALIZE=self.renormalize,
            PADDED=triton.next_power_of_2(experts),
            num_warps=1,
        )
        return choices, weights


@triton.jit
def _route(
    logits,
    choice_bias,
    expert_scales,
    scale,
    choices,
    weights,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    PADDED: tl.constexpr,
):
    token, experts = tl.program_id(0), tl.arange(0, PADDED)
    real = experts < EXPERTS
    scores = tl.load(logits + token * EXPERTS + experts, real, -float("inf")).to(tl.float32)
    merits = scores
    if SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    if choice_bias is not None:
        merits = scores + tl.load(choice_bias + experts, real, 0.0).to(tl.float32)
    # Padding may hold NaN, and must still name real experts.
    merits = tl.where(real, tl.where(merits > -1e30, merits, -1e30), -float("inf"))
    ranks = tl.full((PADDED,), TOP_K, tl.int32)
    for rank in range(TOP_K):
        best = experts == tl.argmax(merits, 0)
        ranks = tl.where(best, rank, ranks)
        merits = tl.where(best, -float("inf"), merits)
    chosen = ranks < TOP_K
    if RENORMALIZE:
        scores /= tl.sum(tl.where(chosen, scores, 0.0)) + 1e-20
    if expert_scales is not None:
        scores *= tl.load(expert_scales + experts, real, 0.0).to(tl.float32)
    tl.store(choices + token * TOP_K + ranks, experts, mask=chosen)
    tl.store(weights + token * TOP_K + ranks, scores * scale, mask=chosen)
