"""MXFP4, as gpt-oss's experts are released."""

from typing import Any

import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from formwork.engine.weights.methods.layout import unpack
from formwork.engine.weights.methods.method import check_keys
from formwork.engine.weights.quantized import GgmlMatrix


class Mxfp4:
    stacks_transposed = False

    def __init__(self, config: dict[str, Any]) -> None:
        check_keys(config, {"dequantize"})
        self.parts = {"blocks": "values", "scales": "scales"}

    def decode(self, parts: dict[str, Tensor]) -> GgmlMatrix:
        return mxfp4_matrix(parts["values"], parts["scales"])


def mxfp4_matrix(values: Tensor, scales: Tensor) -> GgmlMatrix:
    """Converts MXFP4 from safetensors, with neighbours in a byte, to ggml's blocks, which pair halves."""
    low, high = unpack(values, 4).view(*scales.shape, 2, 16).unbind(-2)
    blocks = torch.cat([scales.view(torch.uint8)[..., None], low | high << 4], -1)
    return GgmlMatrix(blocks.flatten(1), GGMLQuantizationType.MXFP4)
