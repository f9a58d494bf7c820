"""The Muon optimizer (Jordan et al. 2024), for the thin matrices of a LoRA adapter."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

_MOMENTUM = 0.8
_FLOOR = 1e-5
"""The epsilon added to an update's squared singular values, so that tiny ones are not scaled up to 1."""


class Muon:
    """Moves each matrix equally far in every direction that its gradient's momentum has.

    In the few hundred steps that a CPU has time for, it learns much more than Adam. torch's own Muon
    iterates on one matrix at a time in bfloat16, which costs a CPU more than the batch does. At a
    rank of 16, an exact decomposition of all matrices of a shape together costs next to nothing.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for parameter in parameters:
            self._by_shape[parameter.shape].append(parameter)
        self.momenta = [torch.zeros_like(torch.stack(each)) for each in self._by_shape.values()]
        """The optimizer's momentum buffers, which are saved so that interrupted training can resume."""

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Takes an optimizer step whose root mean square is `rate`, and clears the gradients."""
        for parameters, momentum in zip(self._by_shape.values(), self.momenta, strict=True):
            gradients = torch.stack([torch.zeros_like(p) if p.grad is None else p.grad for p in parameters])
            updates = _orthogonal(gradients.lerp_(momentum.lerp_(gradients, 1 - _MOMENTUM), _MOMENTUM))
            for parameter, update in zip(parameters, updates, strict=True):
                parameter.add_(update, alpha=-rate * max(update.shape) ** 0.5)
                parameter.grad = None


def _orthogonal(matrices: Tensor) -> Tensor:
    """Orthogonalizes a batch of matrices: sets their singular values to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonal(matrices.mT).mT
    matrices = torch.nn.functional.normalize(matrices, dim=(1, 2))  # type: ignore[arg-type]
    energies, directions = torch.linalg.eigh(matrices @ matrices.mT)
    result: Tensor = (
        (directions * (energies[:, None].clamp(min=0) + _FLOOR).rsqrt()) @ directions.mT @ matrices
    )
    return result
