"""FP8 and NVFP4, as NVIDIA's Model Optimizer exports them. A matrix's own tensors tell which it has."""

from typing import Any

import torch
from torch import Tensor

from formwork.engine.weights.files import Unreadable
from formwork.engine.weights.methods.layout import float8_matrix, nvfp4_matrix
from formwork.engine.weights.methods.method import check_keys
from formwork.engine.weights.quantized import Float8Matrix

CONFIG_FILE = "hf_quant_config.json"
"""The file in which some ModelOpt repositories alone state their quantization."""
ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", "NVFP4", "W4A16_NVFP4")
KEYS = {
    *("quant_algo", "quantized_layers", "config_groups", "exclude_modules", "producer", "quant_library"),
    *("kv_cache_scheme", "kv_cache_quant_algo", "kv_cache_quantized_layers", "kv_cache_schema_version"),
    "kv_cache_deployment_supported",
}


class ModelOpt:
    stacks_transposed = True

    def __init__(self, config: dict[str, Any]) -> None:
        layers = list((config.get("quantized_layers") or {}).values())
        for section in config, *layers:
            if (algorithm := section.get("quant_algo")) not in (*ALGORITHMS, "MIXED_PRECISION", None):
                raise Unreadable(f"it is ModelOpt's {algorithm}, and only {', '.join(ALGORITHMS)} are read")
            check_keys(section, KEYS)
        self.parts = {"weight": "values", "weight_scale": "scales", "weight_scale_2": "global scale"}
        self._blocks = [section["group_size"] for section in (config, *layers) if section.get("group_size")]

    def decode(self, parts: dict[str, Tensor]) -> Float8Matrix:
        values, scales = parts["values"], parts["scales"]
        if values.dtype == torch.uint8:
            return nvfp4_matrix(values, scales.float() * parts["global scale"])
        if scales.ndim == 4:
            return float8_matrix(values, scales[:, 0, :, 0], self._blocks, self._blocks)
        return float8_matrix(values, scales, (), ())
