"""Quantized safetensors: the methods that a config's `quantization_config` may name."""

from collections.abc import Callable
from typing import Any

from formwork.engine.weights.files import Unreadable
from formwork.engine.weights.methods.awq import Awq
from formwork.engine.weights.methods.compressed import CompressedTensors
from formwork.engine.weights.methods.fp8 import Fp8
from formwork.engine.weights.methods.gptq import Gptq
from formwork.engine.weights.methods.method import Method
from formwork.engine.weights.methods.mxfp4 import Mxfp4

METHODS: dict[str, Callable[[dict[str, Any]], Method]] = {
    "awq": Awq,
    "gptq": Gptq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "mxfp4": Mxfp4,
}


def choose_method(config: dict[str, Any]) -> Method:
    """Refuses what the config alone rules out."""
    if (name := str(config.get("quant_method", "an unnamed method")).lower()) not in METHODS:
        raise Unreadable(f"it is quantized with {name}, and only {', '.join(METHODS)} and GGUF are read")
    return METHODS[name](config)
