"""Running on a device, and sending indexes to it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """Make the device this thread's own, as Triton needs, and report its exhaustion as `MemoryError`."""
    try:
        with torch.inference_mode(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            yield
    except torch.OutOfMemoryError as error:
        raise MemoryError(f"{device} is out of memory") from error


def on_device(indexes: ArrayLike, device: torch.device) -> Tensor:
    return torch.from_numpy(np.array(indexes, np.int64)).to(device, non_blocking=True)
