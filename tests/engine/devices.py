"""The card on which tests run: a real one, or in a process of its own the stand-in's (`tests/stand_in/`)."""

import pytest
import torch

from tests import stand_in

INTERPRETED = stand_in.ACTIVE
"""Triton's interpreter runs the kernels. It is slow, so tests take fewer cases."""
KERNEL_DEVICE = torch.device("cuda", 0)
KERNEL_DTYPES = [torch.float32, torch.float16, torch.bfloat16]

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
NEEDS_KERNELS = NEEDS_GPU
NEEDS_STAND_IN = [pytest.mark.gpu, pytest.mark.skipif(not stand_in.ACTIVE, reason="needs the stand-in")]


def needs_cards(count):
    return [
        pytest.mark.gpu,
        pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPUs"),
    ]
