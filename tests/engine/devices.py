"""Where Triton's kernels run in this process.

Triton reads TRITON_INTERPRET as it is imported, so the interpreter gets a process of its own: see
`gpu/test_interpreter.py`. In any other process the same tests are GPU tests.
"""

import os

import pytest
import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
KERNEL_DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
# The interpreter's matrix product is wrong in bfloat16.
KERNEL_DTYPES = [torch.float32, torch.float16] + ([] if INTERPRETED else [torch.bfloat16])

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
NEEDS_KERNELS = [pytest.mark.interpreted] if INTERPRETED else NEEDS_GPU


def needs_cards(count):
    return [
        pytest.mark.gpu,
        pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPUs"),
    ]
