"""The base class of checkpoints, which read weights lazily and check them against the config."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from formwork.caching import CacheEntry
from formwork.engine.weights.files import Unreadable, refusing
from formwork.engine.weights.mapped import FileTensor
from formwork.engine.weights.quantized import Matrix, dense, dequantize
from formwork.engine.weights.skeleton import build_skeleton

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Reader: TypeAlias = Callable[[], Matrix]
COMPARED_ROWS = slice(64)
LEAST_BITS = 4.0
"""The bits for each weight that are assumed of quantized weights whose size is not known."""


@dataclass(frozen=True)
class Experts:
    """The weights of an MoE layer's experts, which are read one at a time, each as [outputs, inputs]."""

    count: int
    read: Callable[[int], Matrix]
    quantized_bytes: int = 0
    """The bytes that the experts take in memory, if they are quantized."""


class _Outline(NamedTuple):
    """The names, shapes and ties of the weights that a model's config implies."""

    shapes: dict[str, tuple[int, ...]]
    ties: dict[str, str]
    """For each tied weight, the name of the weight that it is a copy of."""
    transposed: set[str]
    """The names of the MoE parameters that transformers stores as [experts, inputs, outputs]."""


class LazyCheckpoint(ABC):
    name: str
    config: PreTrainedConfig
    outer_config: PreTrainedConfig
    trust_remote_code = False
    quantized = False
    revision: str | None = None

    @abstractmethod
    def _find_weights(self) -> dict[str, Reader | Experts]:
        """Downloads the files if need be, and reads their headers."""

    @cached_property
    def _skeleton(self) -> "PreTrainedModel":
        return build_skeleton(self.config, trust_remote_code=self.trust_remote_code)

    @cached_property
    def _outline(self) -> _Outline:
        """Returns the names and shapes of the weights that a config implies, cached to spare an import."""
        if self.trust_remote_code or not type(self.config).__module__.startswith("transformers."):
            return _outline_of(self._skeleton)
        inputs = type(self).__name__, self.config.to_json_string()
        entry = CacheEntry[_Outline]("outlines", inputs, ["engine/weights/**/*.py"], ["transformers"])
        return entry.get(lambda: _outline_of(self._skeleton))

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self._outline.shapes

    @cached_property
    def _weights(self) -> dict[str, Reader | Experts]:
        with refusing(self.name):
            weights = self._find_weights()
            self._check_complete(weights)
            for copy, source in self._outline.ties.items():
                stored = [weights[name] for name in (source, copy) if name in weights]
                # Like transformers, believe two different matrices over a config that ties them.
                if len(stored) == 1 or (stored and _start_alike(*stored)):
                    weights[copy] = weights[source] = stored[0]
        return weights

    def inspect(self) -> dict[str, float]:
        return dict.fromkeys(self.shapes, LEAST_BITS) if self.quantized else {}

    def _check_complete(self, weights: dict[str, Reader | Experts]) -> None:
        """Refuses a checkpoint that lacks a weight or has one of the wrong shape, without reading any."""
        ties = self._outline.ties.items()
        present = {*weights, *(name for pair in ties if not weights.keys().isdisjoint(pair) for name in pair)}
        if missing := sorted(self.shapes.keys() - present):
            raise Unreadable(f"it lacks {len(missing)} of a language model's weights, such as {missing[0]}")
        for name, shape in self.shapes.items():
            if isinstance(weight := weights.get(name), FileTensor):
                _check(name, weight, shape)

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def tied(self, name: str, other: str) -> bool:
        return self._weights[name] is self._weights[other]

    def tensor(self, name: str) -> Tensor:
        weight = self._weights[name]
        with refusing(self.name):
            if isinstance(weight, Experts):
                tensor = torch.stack([dense(weight.read(expert)) for expert in range(weight.count)])
                tensor = tensor.mT if name in self._outline.transposed else tensor
            else:
                tensor = dense(weight())
            _check(name, tensor, self.shapes.get(name, tuple(tensor.shape)))
        return tensor

    def matrix(self, name: str, expert: int | None = None) -> Matrix:
        weight, shape = self._weights[name], self.shapes[name]
        if (expert is None) != (len(shape) == 2):
            raise ValueError(f"{name} has the shape {shape}, so `expert` can't be {expert}.")
        if expert is not None and not isinstance(weight, Experts):
            matrix: Matrix = self.tensor(name)[expert]
            return matrix.T if name in self._outline.transposed else matrix  # type: ignore[union-attr]
        with refusing(self.name):
            matrix = weight.read(expert or 0) if isinstance(weight, Experts) else weight()
            _check(name, matrix, shape[:0:-1] if name in self._outline.transposed else shape[-2:])
        return matrix


def _outline_of(skeleton: "PreTrainedModel") -> _Outline:
    shapes = {name: tuple(weight.shape) for name, weight in skeleton.state_dict().items()}
    stacks = {name: name.rpartition(".")[0] for name, shape in shapes.items() if len(shape) == 3}
    transposed = {
        name for name in stacks if getattr(skeleton.get_submodule(stacks[name]), "is_transposed", False)
    }
    return _Outline(shapes, dict(skeleton.all_tied_weights_keys), transposed)


def _start_alike(*weights: Reader | Experts) -> bool:
    return torch.equal(*(dequantize(read(), COMPARED_ROWS) for read in weights if callable(read)))


def _check(name: str, weight: Matrix | FileTensor, expected: tuple[int, ...]) -> None:
    dtype = weight.dtype if isinstance(weight, Tensor | FileTensor) else torch.float32
    if len(weight.shape) > 1 and dtype.itemsize == 1 and dtype != torch.bool:
        raise Unreadable(f"the tensor {name} is {dtype}, and no scales for it are known")
    if tuple(weight.shape) != expected:
        raise Unreadable(
            f"the tensor {name} has the shape {list(weight.shape)}, and its config asks for {list(expected)}"
        )
