"""Puts a checkpoint's weights where the kernels can read them, and owns that memory."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import pad

from formwork.engine.cpu.arena import Arena
from formwork.engine.cpu.caches import CacheLayout
from formwork.engine.cpu.library import Struct, address, ffi, load_kernels
from formwork.engine.cpu.packed.packer import Packer
from formwork.engine.cpu.packed.readers import GRAIN, Precision
from formwork.engine.errors import NotFusable
from formwork.engine.models.architecture import max_context
from formwork.engine.options import EngineOptions
from formwork.engine.weights.checkpoint import Checkpoint
from formwork.engine.weights.lora import load_adapters

ALL = slice(None)
PRECISIONS = ("int4", "int8", "16-bit", "float32")


class Builder:
    """Builds the C structs of a model from its weights.

    Its methods take parts of the streamed `model`, and return what a struct's field holds.
    """

    def __init__(self, checkpoint: Checkpoint, model: nn.Module, options: EngineOptions) -> None:
        assert options.quantize != "fp8"
        self._checkpoint = checkpoint
        self._precision: Precision = options.quantize or (
            "float32" if options.dtype == "float32" else "16-bit"
        )
        self.kernels = kernels = load_kernels(float32_cache=self._precision == "float32")
        cache_bytes = int(options.weight_cache_gb * 1e9)
        self.packer = Packer(ffi, kernels, self._precision, checkpoint.fingerprint, cache_bytes)
        self.max_context = max_context(checkpoint.config)
        self.panel: int = 2 * kernels.lanes
        self.arena = Arena()
        self.caches = CacheLayout(kernels, self.arena)
        self.row_floats = 0
        """The most that one row needs in any buffer of the workspace."""
        self.max_rank = 0
        self._adapters = load_adapters(options, checkpoint)
        self.adapter_count = len(self._adapters)
        self._names = {id(weight): name for name, weight in model.named_parameters()}
        self._adapted: set[str] = set()
        self._structs: list[Any] = []

    def new(self, struct: str, **fields: Any) -> Struct:
        """A tensor among the fields is copied as floats, and None is a null pointer."""
        values = {
            name: self.floats(value) if isinstance(value, Tensor) else value
            for name, value in fields.items()
            if value is not None
        }
        return self.array(struct, [values])

    def array(self, element: str, values: Sequence[Any]) -> Any:
        self._structs.append(ffi.new(f"{element}[]", values))
        return self._structs[-1] + 0

    def floats(self, tensor: Tensor) -> Any:
        return address(self.arena.copy(tensor))

    def reserve(self, row_floats: int) -> None:
        self.row_floats = max(self.row_floats, row_floats)

    def linear(self, module: Any, outputs: slice = ALL, least: Precision = "int4") -> Struct:
        """Some outputs of a module with a `weight`, and perhaps a `bias`. `least` limits rounding."""
        linear = self._pack(module.weight, None, outputs, getattr(module, "bias", None), least)
        self.reserve(max(linear.matrix.inputs, linear.matrix.panels * self.panel))
        self._adapt(linear, self._names[id(module.weight)], outputs)
        return linear

    def expert(self, stack: Tensor, index: int, outputs: slice = ALL, biases: Tensor | None = None) -> Struct:
        return self._pack(stack, index, outputs, None if biases is None else biases[index], "int4")

    def head(self, module: Any) -> Struct:
        return self._pack(module.weight, None, ALL, module.bias, "int8")

    def finish(self) -> None:
        for adapter in self._adapters:
            if left := sorted(adapter.matrices.keys() - self._adapted):
                raise NotFusable(f"they can't apply the adapter {adapter.name} to {left[0]}")
        self.reserve(self.max_rank)
        self._adapters.clear()

    def _pack(
        self, weight: Any, expert: int | None, outputs: slice, bias: Tensor | None, least: Precision
    ) -> Struct:
        key = self._names[id(weight)]
        if weight.shape[-2 if getattr(weight, "transposed", False) else -1] % GRAIN:
            raise NotFusable(f"the model's layer widths are not all multiples of {GRAIN}")
        name = f"{key}[{expert}][{outputs.start}:{outputs.stop}:{outputs.step}]"
        precision = max(self._precision, least, key=PRECISIONS.index)
        matrix = self.packer.pack(name, lambda: self._checkpoint.matrix(key, expert), outputs, precision)
        padded = None if bias is None else pad(bias[outputs], (0, -matrix.outputs % self.panel))
        return self.new("Linear", matrix=matrix, bias=padded)

    def _adapt(self, linear: Struct, key: str, outputs: slice) -> None:
        matrices = [adapter.matrices.get(key) for adapter in self._adapters]
        if not any(matrices):
            return
        self._adapted.add(key)
        linear.adapters = self.array("Lora", [{}] * len(matrices))
        for index, lora in enumerate(matrices):
            if lora:
                up = pad(lora.b[outputs] * lora.scale, (0, 0, 0, -linear.matrix.outputs % self.panel))
                up = up.unflatten(0, (-1, self.panel)).mT
                linear.adapters[index] = self.new("Lora", down=lora.a, up=up, rank=len(lora.a))[0]
                self.max_rank = max(self.max_rank, len(lora.a))
