"""Writes a checkpoint with random weights for a config, in the config's own quantized format.

transformers names the plain tensors, and reads the FP8 and MXFP4 ones for the expected logits. It can't read
ModelOpt's formats on a CPU, so ModelOpt itself writes those, and its own model gives the logits.
"""

import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import pad
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from benchmarks.published.shrinking import VOCABULARY, Config

TOKENS = torch.randint(3, VOCABULARY // 2, (1, 40), generator=torch.Generator().manual_seed(0))
WEIGHTS = "model.safetensors"
PROJECTION = re.compile(r"(?!.*(vision|visual)).*layers\.\d+\..*_proj(_with_mqa)?\.weight")
PRESETS = {"FP8": "FP8_DEFAULT_CFG", "NVFP4": "NVFP4_DEFAULT_CFG", "W4A16_NVFP4": "W4A16_NVFP4_CFG"}
"""The names of ModelOpt's preset configs, by `quant_algo`."""
FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


def write_plain(config: Config, folder: Path) -> None:
    folder.mkdir(parents=True)
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    write_json(folder / "config.json", plain)
    model = _model_class(config).from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.state_dict().items():
        if weight.ndim > 1:
            weight.normal_(0, weight.shape[-1] ** -0.5, generator=generator)
        else:
            # A slow decay, so that a wrong recurrent state still shows many tokens later.
            mean = -3 if name.endswith("A_log") else float(name.endswith(("weight", "scale", "scalar")))
            weight.normal_(mean, 0.3, generator=generator)
    dtype = config.get("dtype") or config.get("torch_dtype") or "bfloat16"
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    write_json(folder / "config.json", plain)


def quantize(config: Config, folder: Path) -> None:
    """Rewrites a plain checkpoint in the layout of the vendors' FP8, or of gpt-oss's MXFP4."""
    quantization, tensors = config["quantization_config"], load_file(folder / WEIGHTS)
    torch.manual_seed(0)
    for name in list(tensors):
        if quantization["quant_method"] == "fp8" and PROJECTION.fullmatch(name):
            tensors[name], tensors[f"{name}_scale_inv"] = _fp8(
                tensors[name], quantization["weight_block_size"]
            )
            if quantization["activation_scheme"] == "static":
                tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(1.0)
        elif quantization["quant_method"] == "mxfp4" and re.search(r"experts\.\w+_proj$", name):
            experts, inputs, outputs = tensors.pop(name).shape
            grid = experts, outputs, inputs // 32
            tensors[f"{name}_blocks"] = torch.randint(256, (*grid, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(120, 123, grid, dtype=torch.uint8)
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    write_json(folder / "config.json", config)


def rename_like(published: list[str], folder: Path) -> None:
    """Renames a checkpoint's tensors to the names in a published safetensors index, matched by suffix."""
    tensors, renamed = load_file(folder / WEIGHTS), {}
    for name, tensor in tensors.items():
        parts = name.split(".")
        endings = (f".{'.'.join(parts[first:])}" for first in range(len(parts) - 1))
        matches = ([each for each in published if f".{each}".endswith(ending)] for ending in endings)
        if found := next(filter(None, matches), None):
            renamed[min(found, key=len)] = tensor
    if len(renamed) < len(tensors):
        raise ValueError(f"The index has names for only {len(renamed)} of {len(tensors)} tensors.")
    save_file(renamed, folder / WEIGHTS, {"format": "pt"})


def transformers_logits(config: Config, folder: Path) -> Tensor:
    stated = AutoConfig.from_pretrained(folder)
    if quantization := getattr(stated, "quantization_config", None):
        quantization["dequantize"] = True
    if getattr(stated, "time_step_limit", (0, 0))[1] > torch.finfo(torch.float32).max:
        stated.time_step_limit = stated.time_step_limit[0], torch.inf  # Else transformers overflows.
    model = _model_class(config).from_pretrained(
        folder, config=stated, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        return model.float()(input_ids=TOKENS, use_cache=False).logits[0]


def modelopt_job(quantization: Config, source: Path, output: Path) -> dict[str, Any]:
    """Builds the job with which tests/producers/scripts/with_modelopt.py quantizes a checkpoint."""
    algorithm, overrides = quantization["quant_algo"], []
    if algorithm == "MIXED_PRECISION":
        layers = quantization["quantized_layers"]
        formats = {_any_layer(name): PRESETS[layer["quant_algo"]] for name, layer in layers.items()}
        overrides.append({"quantizer_name": "*", "enable": False})
        overrides += [
            {"quantizer_name": f"{name}.*weight_quantizer*", "like": each} for name, each in formats.items()
        ]
    for name in quantization.get("exclude_modules") or quantization.get("ignore") or []:
        pattern = _in_transformers(name) + ("" if name.endswith("*") else ".*")
        overrides.append({"quantizer_name": pattern, "enable": False})
    settings = {
        "preset": PRESETS.get(algorithm, PRESETS["NVFP4"]),
        "exact_in": None if algorithm == "FP8" else "nvfp4",
        "overrides": overrides,
    }
    return {"source": source, "output": output, "tokens": TOKENS.tolist(), "settings": settings}


def write_json(path: Path, value: Config) -> None:
    path.write_text(json.dumps(value))


def _in_transformers(module: str) -> str:
    return re.sub(r"^backbone\.", "model.", module)


def _any_layer(module: str) -> str:
    """Turns a module's name into a glob that matches it in every layer.

    All of a layer's experts are one module in transformers.
    """
    return re.sub(r"\d+", "*", re.sub(r"(?<=\.experts)\..*", "", _in_transformers(module)))


def _model_class(config: Config) -> Any:
    return AutoModelForImageTextToText if config.get("vision_config") else AutoModelForCausalLM


def _fp8(weight: Tensor, block: list[int] | None) -> tuple[Tensor, Tensor]:
    (rows, columns), (height, width) = weight.shape, block or weight.shape
    blocks = pad(weight.float(), (0, -columns % width, 0, -rows % height))
    blocks = blocks.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    scales = blocks.abs().amax((1, 3), keepdim=True) / FP8_MAX
    values = (blocks / scales).flatten(2).flatten(0, 1)[:rows, :columns].to(torch.float8_e4m3fn)
    return values.contiguous(), scales[:, 0, :, 0].contiguous() if block else scales.squeeze()
