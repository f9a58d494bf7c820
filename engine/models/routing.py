"""Makes a runner use transformers' choice of MoE experts, for the start-up check.

Rounding alone sends some tokens to another expert, which can move the logits as far as a fault does. So
such a token gets transformers' experts, and the runner's own choice is judged by transformers' scores.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from formwork.engine.weights.skeleton import holds_experts


@dataclass
class Pin:
    """The experts that one MoE layer must use for a pass's first tokens. Each tensor is (rows, top_k).

    A row for which the runner chooses the same experts keeps the runner's weights, so those are checked too.
    """

    experts: Tensor
    """The experts that each token must use, in int32. The pass overwrites them with its own choice."""
    weights: Tensor


@runtime_checkable
class PinningRunner(Protocol):
    """A runner that can be told which MoE experts to use, as its experts are out of torch hooks' reach."""

    def pinned(self, pins: Sequence[Pin]) -> AbstractContextManager[None]:
        """A context that forces each MoE layer's choice of experts, in order, during one pass."""


@dataclass
class Routing:
    """The experts, weights and scores that transformers' MoE router gave each token in one layer."""

    module: str
    """The name of the transformers module that holds an MoE layer's experts."""
    experts: Tensor
    weights: Tensor
    scores: Tensor | None
    """The router's scores of all experts, of which it took the highest.

    None if it chose in some other way.
    """

    def pin(self, tokens: list[int]) -> Pin:
        return Pin(self.experts[tokens].int(), self.weights[tokens].float())

    def regret(self, chosen: Tensor) -> float:
        """How much worse the `chosen` experts score than transformers' choice: 0 for a tie, 1 for chance."""
        if self.scores is None:
            return 0.0
        scores, rounding = self.scores[: len(chosen)].double(), torch.finfo(self.scores.dtype).eps
        best = scores.gather(1, self.experts[: len(chosen)])
        lost = (best - scores.gather(1, chosen.long())).sum() - rounding * best.abs().sum()
        return float(lost / (best - scores.mean(1, keepdim=True)).sum()) if lost > 0 else 0.0


@contextmanager
def recorded(model: nn.Module) -> Iterator[list[Routing]]:
    """A context that records each MoE layer's routing during a forward pass, in the list that it yields."""
    layers: list[Routing] = []

    def note(name: str, _: nn.Module, arguments: tuple, keywords: dict[str, Any]) -> None:
        _, experts, weights = (*arguments, *keywords.values())
        layers.append(Routing(name, experts.cpu(), weights.cpu(), ranking.scores_behind(experts)))

    with ExitStack() as hooks, _LastRanking() as ranking:
        for name, module in model.named_modules():
            if holds_experts(module):
                hooks.enter_context(module.register_forward_pre_hook(partial(note, name), with_kwargs=True))
        yield layers


@contextmanager
def pinned_by_hooks(model: nn.Module, layers: Sequence[Routing], pins: Sequence[Pin]) -> Iterator[None]:
    """Forces an MoE model's routing with hooks, for a runner that calls transformers' expert modules."""
    remaining = iter(pins)

    def reroute(_: nn.Module, arguments: tuple, keywords: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        states, experts, weights = (*arguments, *keywords.values())
        pin, experts, weights = next(remaining), experts.clone(), weights.clone()
        rows, wanted = slice(len(pin.experts)), pin.experts.to(experts, copy=True)
        pin.experts.copy_(experts[rows])
        differs = (experts[rows].sort().values != wanted.sort().values).any(1, keepdim=True)
        experts[rows] = wanted.where(differs, experts[rows])
        weights[rows] = pin.weights.to(weights).where(differs, weights[rows])
        return (states, experts, weights), {}

    with ExitStack() as hooks:
        for name in {layer.module for layer in layers}:
            hooks.enter_context(
                model.get_submodule(name).register_forward_pre_hook(reroute, with_kwargs=True)
            )
        yield


class _LastRanking(TorchFunctionMode):
    """Records the latest call of `topk` in an MoE router, since no router returns its scores.

    No router returns the very scores by which it chooses.
    """

    _last: tuple[Tensor, Tensor] | None = None

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function in (torch.topk, Tensor.topk) and args:
            self._last = args[0], result[1]
        return result

    def scores_behind(self, experts: Tensor) -> Tensor | None:
        if self._last is None or not torch.equal(self._last[1], experts):
            return None
        # A router that first chooses groups rules the other experts out, though a group may lose by a hair.
        return self._last[0].cpu() if self._last[0].isfinite().all() else None
