"""Helpers that choose the torch device and dtype, and run code on that device."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from formwork.engine.errors import ModelRefused
from formwork.engine.options import EngineOptions
from formwork.engine.weights.checkpoint import Checkpoint


def choose_device(name: str) -> torch.device:
    """The device that `--device` names. A card has an index, since `set_device` refuses one without."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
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


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """A context for inference on a device, which turns torch's out-of-memory error into `MemoryError`."""
    try:
        with torch.inference_mode(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            yield
    except torch.OutOfMemoryError as error:
        raise MemoryError(f"{device} is out of memory") from error


def on_device(indexes: ArrayLike, device: torch.device) -> Tensor:
    return torch.from_numpy(np.array(indexes, np.int64)).to(device, non_blocking=True)
