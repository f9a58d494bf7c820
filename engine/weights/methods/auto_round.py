"""AutoRound's own format, which is a config of its own over the tensors of another method."""

from typing import Any

from formwork.engine.weights.files import Unreadable
from formwork.engine.weights.methods import fp8
from formwork.engine.weights.methods.awq import Awq
from formwork.engine.weights.methods.compressed import CompressedTensors
from formwork.engine.weights.methods.gptq import Gptq
from formwork.engine.weights.methods.method import Method, check_keys

FLOAT_TYPES = {"mx_fp", "mx_fp4", "mx_fp8", "nv_fp", "nv_fp4"}


def choose_packing(config: dict[str, Any]) -> Method:
    layers = list((config.get("extra_config") or {}).values())
    check_keys(config, {"packing_format", "backend", *fp8.KEYS})
    for layer in layers:
        check_keys(layer, ())
    # Early releases named the packing `backend`, which transformers sets to "auto".
    packing = config.get("packing_format") or config.get("backend", "auto")
    quantized = [layer for layer in (config, *layers) if (config | layer).get("bits", 4) < 16]
    types = {(config | layer).get("data_type", "int") for layer in quantized}
    stated: dict[str, Any] = {key: config[key] for key in ("bits", "group_size") if key in config}
    if packing == "auto_round:llm_compressor" and types <= FLOAT_TYPES:
        return CompressedTensors({})
    if packing in ("auto_round:fp8", "auto") and types == {"fp"}:
        return fp8.Fp8({key: config[key] for key in fp8.KEYS & config.keys()})
    if types == {"int"} and "awq" in packing:
        return Awq(stated)
    if types == {"int"} and ("gptq" in packing.replace("gptqmodel", "") or packing == "auto"):
        return Gptq(stated)
    if types == {"int"} and packing in ("auto_round", "auto_round:gptqmodel", "auto_round:exllamav2"):
        return Gptq(stated | {"format": "gptq_v2"})
    raise Unreadable(
        f"it is AutoRound's {' and '.join(sorted(types))} packed as {packing}, which is not read"
    )
