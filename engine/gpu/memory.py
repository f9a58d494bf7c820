"""How a card's memory is shared: what passes, sampling and images need, and what is left for the caches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from formwork.engine.gpu.support import triton_obstacle
from formwork.engine.options import EngineOptions

_MARGIN = 0.08
"""The share of the card left for the driver's copy of the graphs, and for fragmentation."""
_TRITON_LOGIT_BYTES = 12
"""The Triton sampler's bytes for each logit: float32 copies for penalties, logprobs and their `logsumexp`."""
_TORCH_LOGIT_BYTES = 44
"""The torch sampler's bytes for each logit, which are more because it also sorts them."""
_MOST_HELD = 0.1
"""The largest share of GPU memory that is withheld from the KV cache for encoding images."""
_SEQUENCES_A_GIB = 4
_MOST_RUNNING = 256
"""The largest default `--max-running` on a GPU. Beyond it, the host's work for a step outlasts a pass."""


def with_default_max_running(options: EngineOptions, device: torch.device) -> EngineOptions:
    """Sets `max_running` from the card's memory, unless it is given."""
    if device.type != "cuda" or "max_running" in options.model_fields_set:
        return options
    total = options.tensor_parallel * torch.cuda.get_device_properties(device).total_memory
    running = min(max(_SEQUENCES_A_GIB * round(total / 2**30), options.max_running), _MOST_RUNNING)
    return options.model_copy(update={"max_running": running})


def spare_device_bytes(
    device: torch.device,
    options: EngineOptions,
    logits: int,
    largest_pass: Callable[[], object],
    largest_head: Callable[[], object],
) -> int:
    """Returns the card's memory that is left for caches, after measuring the largest pass and output head."""
    # Graphs keep a pool of their own, beside the memory of a pass without one.
    working = 2 * _peak_bytes(device, largest_pass) + _peak_bytes(device, largest_head)
    sorts = options.sampler == "torch" or triton_obstacle(device)
    sampling = logits * (_TORCH_LOGIT_BYTES if sorts else _TRITON_LOGIT_BYTES)
    free, total = torch.cuda.mem_get_info(device)
    return int(free - total * _MARGIN - working - sampling)


@contextmanager
def holding_room_for(work: Callable[[], object] | None, device: torch.device) -> Iterator[None]:
    """A context that reserves the GPU memory which `work` needs, so that the KV cache leaves it free."""
    if work is None or device.type != "cuda":
        yield
        return
    needed = _peak_bytes(device, work)
    free, total = torch.cuda.mem_get_info(device)
    held = torch.empty(min(needed, int(_MOST_HELD * total), free // 2), dtype=torch.uint8, device=device)
    yield
    del held
    torch.cuda.empty_cache()  # Torch would keep it for this stream, and the work may have its own.


def _peak_bytes(device: torch.device, work: Callable[[], object]) -> int:
    """Measures the peak GPU memory of `work`, and gives that memory back to the driver afterwards."""
    torch.cuda.reset_peak_memory_stats(device)
    try:
        work()
        torch.cuda.synchronize(device)
        return torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    finally:
        torch.cuda.empty_cache()
