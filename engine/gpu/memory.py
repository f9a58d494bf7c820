"""How much of a GPU's memory is left for the caches."""

from collections.abc import Callable

import torch

from formwork.engine.gpu.support import triton_obstacle
from formwork.engine.options import EngineOptions

_MARGIN = 0.08
"""The share of the card left for the driver's copy of the graphs, and for fragmentation."""
_TRITON_LOGIT_BYTES = 8
"""For each logit: the head's result, and an fp32 copy for penalties or logprobs."""
_TORCH_LOGIT_BYTES = 40
"""The torch sampler also sorts them."""


def spare_device_bytes(
    device: torch.device, options: EngineOptions, logits: int, largest_pass: Callable[[], object]
) -> int:
    """Runs `largest_pass` to learn what it takes. `logits` is the most that one step samples from."""
    torch.cuda.reset_peak_memory_stats(device)
    largest_pass()
    torch.cuda.synchronize(device)
    activations = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    sorts = options.sampler == "torch" or triton_obstacle(device)
    sampling = logits * (_TORCH_LOGIT_BYTES if sorts else _TRITON_LOGIT_BYTES)
    # Graphs keep a pool of their own, beside that of the eager pass before each capture.
    return int(free - total * _MARGIN - 2 * activations - sampling)
