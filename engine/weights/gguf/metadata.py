"""Access to a GGUF file's metadata and table of tensors, for the code of each model family."""

import reprlib
from typing import Any

from gguf import ExpertGatingFuncType
from torch import Tensor

from formwork.engine.weights.files import Unreadable
from formwork.engine.weights.gguf.header import GgufTensor
from formwork.engine.weights.quantized import dequantize

SPARE_KEYS = (
    # The tensors' shapes say the same.
    *("vocab_size", "attention.value_length", "expert_feed_forward_length"),
    *("expert_shared_feed_forward_length", "tensor_data_layout"),
    # They have no effect on the logits of text.
    *("pooling_type", "rope.dimension_sections", "n_deepstack_layers", "rope.scaling.finetuned"),
)
NEUTRAL_VALUES = {
    "rope.scaling.attn_factor": 1,
    "expert_weights_scale": 1,
    "expert_weights_norm": True,
    "expert_gating_func": ExpertGatingFuncType.SOFTMAX,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
}


class Metadata:
    """A GGUF file's keys and tensors, with a record of which keys have been read."""

    def __init__(self, values: dict[str, Any], tensors: dict[str, GgufTensor]) -> None:
        self.architecture: str = values.get("general.architecture", "not stated")
        self._values = {key.removeprefix(f"{self.architecture}."): value for key, value in values.items()}
        self._unread = {key for key in self._values if f"{self.architecture}.{key}" in values}
        self.tensors = tensors

    def __getitem__(self, key: str) -> Any:
        if key not in self._values:
            raise Unreadable(f"its metadata lacks {key}")
        return self.get(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._unread.discard(key)
        return self._values.get(key, default)

    def check_all_read(self, spare: tuple[str, ...]) -> None:
        """Refuses a GGUF file with a setting that nothing read, unless it is off or starts with `spare`."""
        for key in sorted(self._unread):
            value = self._values[key]
            is_on = any(value) if isinstance(value, list) else value
            if is_on and value != NEUTRAL_VALUES.get(key) and not key.startswith((*SPARE_KEYS, *spare)):
                shown = reprlib.repr(value)
                raise Unreadable(f"it sets {self.architecture}.{key} to {shown}, which is not implemented")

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
