"""A GGUF file's keys and tensors, as families read them."""

from typing import Any

from torch import Tensor

from formwork.engine.weights.files import Unreadable
from formwork.engine.weights.gguf.header import GgufTensor
from formwork.engine.weights.quantized import dequantize


class Metadata:
    """Implements `families.spec.gguf.Metadata`."""

    def __init__(self, values: dict[str, Any], tensors: dict[str, GgufTensor]) -> None:
        self.architecture = values.get("general.architecture")
        self._values = {key.removeprefix(f"{self.architecture}."): value for key, value in values.items()}
        self.tensors = tensors

    def __getitem__(self, key: str) -> Any:
        if key not in self._values:
            raise Unreadable(f"its metadata lacks {key}")
        return self._values[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self._values.get(key, default)

    def renamed(self, keys: dict[str, str], prefix: str = "") -> dict[str, Any]:
        return {name: self[prefix + key] for name, key in keys.items() if prefix + key in self._values}

    @property
    def layers(self) -> int:
        return self["block_count"] - self.get("nextn_predict_layers", 0)

    def by_layer(self, key: str, default: Any = None) -> list:
        value = self[key] if default is None else self.get(key, default)
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def has(self, tensor: str) -> bool:
        return any(name == tensor or name.endswith(f".{tensor}") for name in self.tensors)

    def shape(self, tensor: str) -> tuple[int, ...]:
        return self._tensor(tensor).data.shape

    def vector(self, tensor: str) -> Tensor:
        return dequantize(self._tensor(tensor)()).flatten()

    def _tensor(self, name: str) -> GgufTensor:
        if name not in self.tensors:
            raise Unreadable(f"it lacks the tensor {name}")
        return self.tensors[name]
