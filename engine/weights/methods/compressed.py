"""compressed-tensors, which llm-compressor writes. A matrix's own tensors tell which format it has."""

from typing import Any

import torch
from torch import Tensor

from formwork.engine.weights.files import Unreadable
from formwork.engine.weights.methods.layout import (
    by_row,
    float8_matrix,
    in_group_order,
    nvfp4_matrix,
    span,
    unpack,
)
from formwork.engine.weights.methods.method import check_keys
from formwork.engine.weights.methods.mxfp4 import mxfp4_matrix
from formwork.engine.weights.quantized import IntegerMatrix, Matrix

FORMATS = {
    *("dense", "mixed-precision", "naive-quantized", "int-quantized", "pack-quantized", "float-quantized"),
    *("mxfp8-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized"),
}
KEYS = {
    *("config_groups", "format", "sparsity_config", "transform_config", "kv_cache_scheme", "version"),
    *("quantization_status", "global_compression_ratio", "run_compressed", "attention_input_activations"),
}
GROUP_KEYS = {"targets", "weights", "input_activations", "output_activations", "format"}
WEIGHT_KEYS = {
    *("num_bits", "type", "symmetric", "strategy", "block_structure", "actorder", "zp_dtype"),
    *("observer", "observer_kwargs"),
}


class CompressedTensors:
    stacks_transposed = False

    def __init__(self, config: dict[str, Any]) -> None:
        groups = list((config.get("config_groups") or {}).values())
        for section in config, config.get("sparsity_config") or {}, *groups:
            if (layout := section.get("format") or "dense") not in FORMATS:
                raise Unreadable(f"it has compressed-tensors' {layout} format, which is not supported")
        for transform in ((config.get("transform_config") or {}).get("config_groups") or {}).values():
            if any(not use["location"].startswith("weight_") for use in transform["apply"]):
                raise Unreadable("it rotates activations (transform_config), which is not supported")
        self.parts = {
            "weight": "values",
            "weight_packed": "values",
            "weight_scale": "scales",
            "weight_zero_point": "zeros",
            "weight_g_idx": "groups",
            "weight_shape": "shape",
            "weight_global_scale": "divisor",
        }
        schemes = [group["weights"] for group in groups if group.get("weights")]
        check_keys(config, KEYS)
        for group in groups:
            check_keys(group, GROUP_KEYS)
            check_keys(group.get("weights") or {}, WEIGHT_KEYS)
        self._keeps_originals = any(section.get("format") == "dense" for section in (config, *groups))
        blocks = [scheme.get("block_structure") or [1, scheme.get("group_size") or -1] for scheme in schemes]
        self._heights, self._widths = [block[0] for block in blocks], [block[1] for block in blocks]
        self._bits = [scheme["num_bits"] for scheme in schemes]

    def decode(self, parts: dict[str, Tensor]) -> Matrix:
        values, scales = parts["values"], parts["scales"]
        if values.dtype in (torch.int8, torch.int32):
            return self._integers(parts)
        if values.dtype == torch.uint8 and scales.dtype != torch.float8_e4m3fn:
            return mxfp4_matrix(values, scales)
        if values.dtype == torch.uint8:
            # A stack's gate and up projections keep a divisor each.
            return nvfp4_matrix(values, scales.float() / by_row(parts["divisor"], len(values)))
        if values.itemsize > 1 and self._keeps_originals:
            return values
        return float8_matrix(values, scales, self._heights, self._widths)

    def _integers(self, parts: dict[str, Tensor]) -> Matrix:
        """Decodes a matrix of signed integers. Packed ones are stored with half of their range added."""
        values = parts["values"]
        if values.dtype == torch.int8:
            bits, values = 8, values.view(torch.uint8) ^ 0x80
        else:
            inputs = int(parts["shape"][-1])
            fitting = [bits for bits in self._bits if -(-inputs * bits // 32) == values.shape[1]]
            if not fitting:
                raise ValueError(f"{values.shape[1]} words for {inputs} weights")
            bits, values = fitting[0], unpack(values, fitting[0])[:, :inputs].contiguous()
        grid = parts["scales"].float()
        zeros = parts.get("zeros", torch.zeros_like(grid))
        if zeros.dtype == torch.int32:
            zeros = unpack(zeros.T, bits).T[: len(grid)].short()
        else:
            zeros = zeros.short() + 2 ** (bits - 1)
        scales, zeros = (by_row(each, len(values), self._heights) for each in (grid, zeros))
        group_size = span(values.shape[1], scales.shape[1], self._widths)
        return in_group_order(IntegerMatrix(values, scales, zeros, group_size, bits), parts.get("groups"))
