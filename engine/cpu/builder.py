"""Builds a model's C structs and packed weights for the CPU kernels, and owns their memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from formwork.engine.cpu.arena import Arena
from formwork.engine.cpu.caches import CacheLayout
from formwork.engine.cpu.library import Struct, address, ffi, load_kernels
from formwork.engine.cpu.packed.packer import Packer
from formwork.engine.cpu.packed.readers import Precision
from formwork.engine.cpu.plan import Linear, Node, PagedCache, Plan
from formwork.engine.errors import NotFusable
from formwork.engine.options import EngineOptions
from formwork.engine.weights.checkpoint import Checkpoint
from formwork.engine.weights.lora import Adapter

PRECISIONS = ("int4", "int8", "16-bit", "float32")


class Builder:
    """Builds the C structs of a model, which stay valid for as long as it lives."""

    def __init__(self, checkpoint: Checkpoint, adapters: list[Adapter], options: EngineOptions) -> None:
        assert options.quantize != "fp8"
        self.precision: Precision = options.quantize or (
            "float32" if options.dtype == "float32" else "16-bit"
        )
        self.kernels = kernels = load_kernels(float32_cache=self.precision == "float32")
        cache_bytes = int(options.weight_cache_gb * 1e9)
        self.packer = Packer(ffi, kernels, self.precision, checkpoint.fingerprint, cache_bytes)
        self.arena = Arena()
        self.caches = CacheLayout(kernels, self.arena)
        self._adapters = adapters
        self.adapter_count = len(adapters)
        self._structs: list[Any] = []

    def model(self, plan: Plan, checkpoint: Checkpoint) -> Struct:
        """Builds the CPU kernels' `Model` struct, with packed weights and adapters. Raises `NotFusable`."""
        adapters, self._adapters = self._adapters, []
        return _Linking(self, checkpoint, adapters).model(plan.model)

    def new(self, struct: str, **fields: Any) -> Struct:
        return self.array(struct, [fields])

    def array(self, element: str, values: Sequence[Any]) -> Any:
        self._structs.append(ffi.new(f"{element}[]", values))
        return self._structs[-1] + 0

    def floats(self, tensor: Tensor) -> Any:
        return address(self.arena.copy(tensor))


class _Linking:
    """Converts a model's plan to C structs, building each shared node once."""

    def __init__(self, builder: Builder, checkpoint: Checkpoint, adapters: list[Adapter]) -> None:
        self._builder, self._checkpoint, self._adapters = builder, checkpoint, adapters
        self._panel = builder.kernels.panel_outputs()
        self._adapted: set[str] = set()
        self._max_rank = 0
        self._built: dict[Node | Linear | PagedCache, Struct] = {}

    def model(self, node: Node) -> Struct:
        model = self._struct(node)
        for adapter in self._adapters:
            if left := sorted(adapter.matrices.keys() - self._adapted):
                raise NotFusable(f"they can't apply the adapter {adapter.name} to {left[0]}")
        model.max_rank = self._max_rank
        return model

    def _struct(self, part: Node | Linear | PagedCache) -> Struct:
        if part not in self._built:
            match part:
                case Node():
                    self._built[part] = self._node(part)
                case Linear():
                    self._built[part] = self._linear(part)
                case PagedCache():
                    self._built[part] = self._builder.caches.add_paged(part.window, part.token_bytes)
        return self._built[part]

    def _node(self, node: Node) -> Struct:
        declared = dict(ffi.typeof(node.struct).fields)
        fields = {name: self._value(value, declared[name].type) for name, value in node.fields.items()}
        struct = self._builder.new(node.struct, **fields)
        if node.struct == "Recurrence":
            self._builder.caches.add_recurrence(struct)
        elif node.struct == "Moe":
            self._check_experts(struct.experts[0 : struct.count])
        return struct

    def _value(self, value: Any, c_type: Any) -> Any:
        """Converts a value in a model's plan to what a C struct's field of this type holds."""
        match value:
            case np.ndarray():
                return self._builder.floats(torch.tensor(value))
            case list():
                element = c_type.item
                return self._builder.array(element.cname, [self._value(each, element) for each in value])
            case Node() | Linear() | PagedCache():
                return self._struct(value) if c_type.kind == "pointer" else self._struct(value)[0]
        return value

    def _linear(self, linear: Linear) -> Struct:
        builder, key, outputs = self._builder, linear.weight, linear.outputs
        name = f"{key}[{linear.expert}][{outputs.start}:{outputs.stop}:{outputs.step}]"
        precision = max(builder.precision, linear.least, key=PRECISIONS.index)
        matrix = builder.packer.pack(
            name, lambda: self._checkpoint.matrix(key, linear.expert), outputs, precision
        )
        struct, padding = builder.new("Linear", matrix=matrix), -matrix.outputs % self._panel
        if linear.bias is not None:
            struct.bias = builder.floats(pad(torch.tensor(linear.bias), (0, padding)))
        updates = [adapter.matrices.get(key) for adapter in self._adapters]
        if linear.expert is None and any(updates):
            self._adapted.add(key)
            struct.adapters = builder.array("Lora", [{}] * len(updates))
            for index, lora in enumerate(updates):
                if lora:
                    up = pad(lora.b[outputs] * lora.scale, (0, 0, 0, padding))
                    down, up = builder.floats(lora.a), builder.floats(up.unflatten(0, (-1, self._panel)).mT)
                    struct.adapters[index] = {"down": down, "up": up, "rank": len(lora.a)}
                    self._max_rank = max(self._max_rank, len(lora.a))
        return struct

    def _check_experts(self, experts: Sequence[Struct]) -> None:
        """Raises `NotFusable` if an MoE layer's experts differ in quantization: they share their input."""
        same_encoding, first = self._builder.kernels.same_encoding, experts[0]
        for other in experts:
            for a, b in (first.gate, other.gate), (first.up, other.up), (first.down, other.down):
                if a and not same_encoding(ffi.addressof(a, "matrix"), ffi.addressof(b, "matrix")):
                    raise NotFusable("the experts of one layer are quantized in different ways")
