"""Quantized safetensors: the methods that a config's `quantization_config` may name."""

from collections.abc import Callable
from typing import Any

from formwork.engine.weights.files import Unreadable
from formwork.engine.weights.methods.auto_round import choose_packing
from formwork.engine.weights.methods.awq import Awq
from formwork.engine.weights.methods.compressed import CompressedTensors
from formwork.engine.weights.methods.fp8 import Fp8
from formwork.engine.weights.methods.gptq import Gptq
from formwork.engine.weights.methods.method import Method
from formwork.engine.weights.methods.modelopt import ModelOpt
from formwork.engine.weights.methods.mxfp4 import Mxfp4

METHODS: dict[str, Callable[[dict[str, Any]], Method]] = {
    "awq": Awq,
    "gptq": Gptq,
    "auto-round": choose_packing,
    "compressed-tensors": CompressedTensors,
    "modelopt": ModelOpt,
    "fp8": Fp8,
    "mxfp4": Mxfp4,
}
OTHER_NAMES = {"intel/auto-round": "auto-round", "auto_round": "auto-round", "modelopt_fp4": "modelopt"}


def choose_method(config: dict[str, Any]) -> Method:
    """Returns the reader for a `quantization_config`, or refuses an unknown method or setting."""
    unnamed = "modelopt" if "quant_algo" in config else "an unnamed method"
    name = str(config.get("quant_method", unnamed)).lower()
    if (name := OTHER_NAMES.get(name, name)) not in METHODS:
        raise Unreadable(f"it is quantized with {name}, and only {', '.join(METHODS)} and GGUF are read")
    return METHODS[name](config)
