"""FP8 with a scale for each tensor, channel or block. The scales of activations are not used."""

from typing import Any

from torch import Tensor

from formwork.engine.weights.methods.layout import float8_matrix
from formwork.engine.weights.methods.method import check_keys
from formwork.engine.weights.quantized import Float8Matrix

KEYS = {"weight_block_size", "fmt", "scale_fmt", "activation_scheme", "kv_cache_scheme", "dequantize"}


class Fp8:
    stacks_transposed = False

    def __init__(self, config: dict[str, Any]) -> None:
        check_keys(config, KEYS)
        # Despite its name, weight_scale_inv multiplies the values too.
        self.parts = dict.fromkeys(("weight_scale_inv", "weight_scale", "scale_inv"), "scales")
        self.parts["weight"] = "values"
        self._block = config.get("weight_block_size") or []

    def decode(self, parts: dict[str, Tensor]) -> Float8Matrix:
        return float8_matrix(parts["values"], parts["scales"], self._block[:1], self._block[1:])
