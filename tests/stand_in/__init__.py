"""A strict stand-in for CUDA cards, on which a CPU build of torch runs the code that only a card runs.

    python -m tests.stand_in pytest -m gpu tests/engine/gpu/test_runner.py
    python -m tests.stand_in formwork serve FOLDER

A tensor "on a card" is a CPU tensor whose storage is marked, and Triton's interpreter runs the kernels.
What CUDA refuses raises the same kind of error here. What CUDA would let pass in silence, with wrong
results or a stall, raises `Fault`. `test_faults.py` plants one of each kind.

| Module | What it stands in for |
|---|---|
| `card` | Memory, streams and events, and the order of the work on them |
| `operations` | torch's operations and copies |
| `scaled` | Products on the FP8 tensor cores |
| `ptx` | The kernels' inline PTX |
| `graphs` | CUDA graphs, which are replayed from their record, not by running the Python again |
| `kernels`, `arithmetic` | Triton's launcher, and the arithmetic that its interpreter lacks |
| `collectives` | NCCL, over gloo |
| `driver` | The functions of `torch.cuda`. It installs all of these |

`test_runs.py` is how CI runs the GPU tests on it, and `unreached.py` lists the lines that they miss.

It shows nothing of speed, of races between a kernel's programs, of the allocator's fragmentation, or of
what cuBLAS, NCCL and Triton's compiler do.
"""

import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
GPU_TESTS = ("tests/engine/sampling", "tests/engine/gpu", "tests/engine/parallel", "tests/stand_in")
ACTIVE = os.environ.get("STAND_IN") == "1"


def environment() -> dict[str, str]:
    """The variables under which a Python process, and each that it starts, has the stand-in's cards."""
    path = [Path(__file__).with_name("startup"), ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    added = {"STAND_IN": "1", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    return os.environ | added | {"PYTHONPATH": os.pathsep.join(map(str, path))}
