"""PEFT's LoRA adapters, as the low-rank update of each matrix."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.utils.hub import cached_file

from formwork.engine.options import EngineOptions
from formwork.engine.weights.checkpoint import Checkpoint
from formwork.engine.weights.files import Unreadable, refusing
from formwork.engine.weights.safetensors import list_tensors

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
UNSUPPORTED = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "use_bdlora": "block-diagonal LoRA",
    "kasa_config": "KaSA",
    "modules_to_save": "whole trained modules",
    "trainable_token_indices": "trained token embeddings",
    "target_parameters": "updates of stacked experts",
    "layer_replication": "repeated layers",
    "lora_bias": "trained biases",
    "bias": "trained biases",
}
ALTERS_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
"""The values of PEFT's `init_lora_weights` that also change the base weights, as PiSSA does."""
FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
LANGUAGE_MODEL = re.compile(r"^(model\.)?(language_model|text_model)(\.model)?\.")


@dataclass(frozen=True, eq=False)
class LoraMatrix:
    """One LoRA update, which adds `scale * x @ a.T @ b.T` to a projection's output."""

    a: Tensor
    """LoRA's down projection, in fp32, of shape [rank, inputs]."""
    b: Tensor
    """LoRA's up projection, in fp32, of shape [outputs, rank]."""
    scale: float


@dataclass(frozen=True)
class Adapter:
    name: str
    matrices: dict[str, LoraMatrix]
    """The adapter's updates, by the checkpoint's name of the weight that each applies to."""


def load_adapters(options: EngineOptions, checkpoint: Checkpoint) -> list[Adapter]:
    """Loads the LoRA adapters in the order of `options.adapters`, without reading the base weights."""
    return [_load_adapter(name, path, checkpoint) for name, path in options.adapters.items()]


def _load_adapter(name: str, path: str, checkpoint: Checkpoint) -> Adapter:
    with refusing(f"the adapter {name} from {path}"):
        config = _read_config(_fetch(path, CONFIG_FILE))
        factors: dict[str, dict[str, Tensor]] = {}
        for key, read in list_tensors(_fetch(path, *WEIGHT_FILES)).items():
            if not (match := FACTOR.fullmatch(key)):
                raise Unreadable(f"its tensor {key} is not the A or B of a projection")
            factors.setdefault(match[1], {})[match[2]] = read().float().clone()
        matrices = {}
        for module, pair in factors.items():
            if len(pair) < 2:
                raise Unreadable(f"it has only one of A and B for {module}")
            # B starts at zero, and stays there in a tower that text-only training never ran.
            if pair["B"].any():
                weight = LANGUAGE_MODEL.sub("model.", module) + ".weight"
                matrices[weight] = LoraMatrix(pair["A"], pair["B"], _scale(config, module, len(pair["A"])))
                _check_fit(weight, matrices[weight], config, checkpoint)
    return Adapter(name, matrices)


def _fetch(path: str, *files: str) -> Path:
    folder = Path(path).expanduser()
    if not folder.is_dir() and (folder.exists() or path.startswith(("/", ".", "~"))):
        raise Unreadable(f"it is not a folder with {CONFIG_FILE}")
    source = str(folder) if folder.is_dir() else path
    for file in files:
        if found := cached_file(source, file, _raise_exceptions_for_missing_entries=False):
            return Path(found)
    raise Unreadable(f"it has no {files[0]}")


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = {key: value for key, value in json.loads(path.read_bytes()).items() if value is not None}
    except (ValueError, AttributeError) as error:
        raise Unreadable(f"its {CONFIG_FILE} is not a JSON object ({error})") from None
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise Unreadable(f"its peft_type is {kind}, and only LORA is supported")
    for key, feature in UNSUPPORTED.items():
        if config.get(key) and config[key] != "none":
            raise Unreadable(f"it uses {feature} ({key}), which only merging into the model can serve")
    if str(start := config.get("init_lora_weights")).lower().startswith(ALTERS_THE_BASE):
        raise Unreadable(f"it was trained on weights that {start} altered (init_lora_weights)")
    for key in "r", "lora_alpha":
        if not isinstance(config.get(key), int | float):
            raise Unreadable(f"its {CONFIG_FILE} has no number for {key}")
    return config


def _scale(config: dict[str, Any], module: str, rank: int) -> float:
    def setting(default: str, patterns: str) -> float:
        chosen = (v for key, v in config.get(patterns, {}).items() if re.match(rf"(.*\.)?({key})$", module))
        return next(chosen, config[default])

    if rank != (stated := setting("r", "rank_pattern")):
        raise Unreadable(f"its {module} has rank {rank}, and its config says {stated}")
    return setting("lora_alpha", "alpha_pattern") / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _check_fit(weight: str, update: LoraMatrix, config: dict[str, Any], checkpoint: Checkpoint) -> None:
    shape = checkpoint.shapes.get(weight)
    if shape is None or not re.search(r"\.\d+\.", weight):
        raise Unreadable(f"it adapts {weight}, which is no projection in a layer of {checkpoint.name}")
    found = len(update.b), update.a.shape[1]
    if found != (shape[::-1] if config.get("fan_in_fan_out") else shape) or update.b.shape[1] != len(
        update.a
    ):
        raise Unreadable(f"it is for a {weight} of shape {list(found)}, and the model's is {list(shape)}")
    if not (update.a.isfinite().all() and update.b.isfinite().all()):
        raise Unreadable(f"its update of {weight} is not finite")
