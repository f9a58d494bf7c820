"""Chooses the device and the precision of a stock model."""

import torch

from formwork.engine.errors import ModelRefused
from formwork.engine.options import EngineOptions
from formwork.engine.weights.checkpoint import Checkpoint


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdecimal()):
        raise ModelRefused(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise ModelRefused(
            f"There is no device {name!r}: torch sees {torch.cuda.device_count()} CUDA devices."
        )
    return torch.device(kind, int(index or 0)) if kind == "cuda" else torch.device(kind)


def choose_dtype(checkpoint: Checkpoint, options: EngineOptions, device: torch.device) -> torch.dtype:
    stored = checkpoint.config.dtype
    if device.type == "cpu":
        # The CPU's runners convert the weights as they pack them, so a second rounding would only lose.
        return torch.float32 if options.dtype == "float32" else stored or torch.float32
    if options.dtype != "auto":
        return getattr(torch, options.dtype)
    if stored != torch.float16 and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float16
