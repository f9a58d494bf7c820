"""Checks what a GPU supports: its compute capability, FP8 and Triton."""

import os
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import torch


def capability(device: torch.device) -> tuple[int, int]:
    """The card's compute capability. The CPU, where Triton's interpreter runs no PTX, has (0, 0)."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


def has_fp8(device: torch.device) -> bool:
    """Whether the card has instructions that convert and multiply FP8 numbers."""
    return capability(device) >= (8, 9)


def triton_obstacle(device: torch.device) -> str | None:
    """Why Triton's kernels can't run on the device, or None where they can."""
    if find_spec("triton") is None:
        return "the triton package is not installed"
    import triton

    if device.type == "cpu" and triton.knobs.runtime.interpret:
        return None
    if device.type != "cuda":
        return "it needs a CUDA device, or TRITON_INTERPRET=1 on the CPU"
    if capability(device) < (8, 0):
        return "it needs a GPU of compute capability 8.0 or later"
    if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        return "it needs a C compiler, and neither gcc nor clang is installed"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "it needs Python's C headers, such as the python3-dev package"
    return None
