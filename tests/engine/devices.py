"""Where Triton's kernels run in this process: on a card, on the stand-in's card, or on the CPU.

Triton reads TRITON_INTERPRET when it is imported, so the last two get a process of their own: see
`gpu/test_interpreter.py` and `tests/stand_in/`. In any other process the same tests need a real card.
"""

import os

import pytest
import torch

from tests import stand_in

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
"""The kernels are slow, so tests take fewer cases. That holds on the stand-in too."""
ON_CARD = stand_in.ACTIVE or not INTERPRETED
KERNEL_DEVICE = torch.device("cuda", 0) if ON_CARD else torch.device("cpu")
# The interpreter computes wrongly in bfloat16, which the stand-in mends.
KERNEL_DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * ON_CARD

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
NEEDS_KERNELS = NEEDS_GPU if ON_CARD else [pytest.mark.interpreted]
NEEDS_STAND_IN = [pytest.mark.gpu, pytest.mark.skipif(not stand_in.ACTIVE, reason="needs the stand-in")]


def needs_cards(count):
    return [
        pytest.mark.gpu,
        pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPUs"),
    ]
