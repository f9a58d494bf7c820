"""The Triton sampler against xgrammar's mask kernel with torch's softmax and multinomial."""

from collections.abc import Iterator

import torch
import xgrammar
from torch import Tensor

from benchmarks.gpu.figures import Figure
from benchmarks.gpu.timing import device_time, wall_time
from benchmarks.gpu.workload import CARD, Plan
from formwork.engine.protocols import Masks, SampleRow
from formwork.engine.request import SamplingParams
from formwork.engine.sampling import create_sampler
from formwork.engine.sampling.device import Settings
from formwork.engine.sampling.fused import choose_tokens

_PLAIN = Settings(mask_row=0, scale=1, uniform=0.5, top_k=0, top_p=1, min_p=0)


def measure_sampling(plan: Plan, batch: int) -> Iterator[Figure]:
    logits = (3 * torch.randn(batch, plan.vocab_size, device=CARD)).to(plan.dtype)
    words = -(-plan.vocab_size // 32)
    bits = torch.randint(-(2**31), 2**31, (batch, words), dtype=torch.int32, device=CARD)
    yield from _against_xgrammar(logits, bits)
    if batch == plan.batches[-1]:
        yield from _against_one_read(logits, bits)


def _against_xgrammar(logits: Tensor, bits: Tensor) -> Iterator[Figure]:
    batch, device = len(logits), logits.device
    overwritten = logits.clone()

    def baseline(bits: Tensor) -> Tensor:
        xgrammar.apply_token_bitmask_inplace(overwritten, bits)
        return overwritten.softmax(1, dtype=torch.float32).multinomial(1)

    theirs, ours = device_time(lambda: baseline(bits)), _kernel_time(logits, bits, _PLAIN)
    detail = f"{ours:.0f} us against {theirs:.0f}"
    yield Figure(f"masked sampling, speed-up, batch {batch}", theirs / ours, detail, at_least=2)

    sampler = create_sampler("triton", device, logits.shape[1])
    masks = Masks(sampler.mask_buffer(batch), list(range(batch)))
    masks.bits[:] = bits.cpu().numpy()
    rows = [SampleRow(SamplingParams(), 0.5)] * batch
    theirs = wall_time(lambda: baseline(torch.from_numpy(masks.bits).to(device)).tolist())
    ours = wall_time(lambda: sampler.sample(logits, rows, masks)())
    yield Figure(
        f"masked sampling with the host's work, speed-up, batch {batch}",
        theirs / ours,
        f"{ours:.0f} us against {theirs:.0f}",
    )

    truncated = _kernel_time(logits, bits, _PLAIN._replace(top_k=50, top_p=0.9), truncates=True)
    yield Figure(f"sampling with top-k and top-p, milliseconds, batch {batch}", truncated / 1000)


def _against_one_read(logits: Tensor, bits: Tensor) -> Iterator[Figure]:
    read = min(device_time(reduce) for reduce in (logits.sum, lambda: logits.amax(1)))
    for name, scale in [("greedy", 0), ("temperature", 1 / 0.7)]:
        ours = _kernel_time(logits, bits, _PLAIN._replace(scale=scale))
        detail = f"{ours:.0f} us against {read:.0f}"
        yield Figure(
            f"{name} over one read of the logits, batch {len(logits)}", ours / read, detail, at_most=3
        )


def _kernel_time(logits: Tensor, bits: Tensor, row: Settings, truncates: bool = False) -> float:
    table = [row._replace(mask_row=index) for index in range(len(logits))]
    settings = torch.tensor(table, dtype=torch.float32, device=logits.device)
    return device_time(lambda: choose_tokens(logits, bits, settings, truncates))
