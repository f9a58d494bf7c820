"""The start-up check that a runner computes what transformers' forward pass does."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import torch
from torch import Tensor

from formwork.engine.cache.specs import StatePlan
from formwork.engine.models.routing import PinningRunner, pinned_by_hooks, recorded
from formwork.engine.protocols import Runner, RunnerInfo, Segment

if TYPE_CHECKING:
    from transformers import PreTrainedModel

PROBE_TOKENS = 12
TOLERANCES = {torch.float32: 0.01, torch.float16: 0.03, torch.bfloat16: 0.15}
"""The start-up check's tolerance for each type, as a share of the logits' spread.

It is well above rounding.
"""
FP8_KV_TOLERANCE = 0.3
"""The start-up check's tolerance under `--kv-cache-dtype fp8`, whose rounding adds 0.04 for SmolLM2-135M."""


@runtime_checkable
class GraphRunner(Protocol):
    """A runner that replays its passes from CUDA graphs, in which no hook runs."""

    def uncaptured(self) -> AbstractContextManager[None]:
        """Within the block, the runner launches its graphs' kernels one by one, on the same sizes."""


class Reference:
    """transformers' logits and MoE routing for a few tokens, to check a runner against at start-up.

    Compute it before a runner alters the model.
    """

    @torch.no_grad()
    def __init__(self, model: "PreTrainedModel") -> None:
        vocab_size = model.get_input_embeddings().num_embeddings
        tokens = torch.randint(vocab_size, (PROBE_TOKENS,), generator=torch.Generator().manual_seed(0))
        self._model, self._tokens = model, tokens.tolist()
        with _without_kernel_advice(), recorded(model) as self._routing:
            logits = model(input_ids=tokens[None].to(model.device), use_cache=False).logits[0]
        self._logits = logits.float().cpu()
        self.tolerance = TOLERANCES[logits.dtype if model.device.type == "cpu" else model.dtype]

    def error(self, runner: Runner) -> float:
        """Returns a runner's error against transformers' logits, over their spread. It overwrites caches.

        With experts, that is under transformers' routing, and no less than any router's `regret`.
        """
        if not self._routing:
            return self._distance(self._free_logits(runner))
        if not isinstance(runner, GraphRunner):
            return self._pinned_error(runner)
        replayed = self._free_logits(runner)
        with runner.uncaptured():
            launched, error = self._free_logits(runner), self._pinned_error(runner)
        # By the median token, as a kernel whose sums vary from run to run may still tip a router.
        drift = (_spreads(replayed - launched) / _spreads(launched)).median()
        return _worst(error, float(drift))

    def _free_logits(self, runner: Runner) -> Tensor:
        return torch.cat([_run(runner, segments) for segments in self._passes(runner.info)])

    def _pinned_error(self, runner: Runner) -> float:
        by_hooks = partial(pinned_by_hooks, self._model, self._routing)
        pinned = runner.pinned if isinstance(runner, PinningRunner) else by_hooks
        logits, choices = [], []
        for *neighbours, segment in self._passes(runner.info):
            # A neighbour's logits are not read, so any routing will do for it.
            tokens = [*[0] * len(neighbours), *range(segment.start, segment.end)]
            pins = [layer.pin(tokens) for layer in self._routing]
            with pinned(pins):
                logits.append(_run(runner, [*neighbours, segment]))
            choices.append([pin.experts[len(neighbours) :] for pin in pins])
        regrets = (layer.regret(torch.cat(own)) for layer, *own in zip(self._routing, *choices, strict=True))
        return _worst(self._distance(torch.cat(logits)), *regrets)

    def _distance(self, logits: Tensor) -> float:
        expected = self._logits[: len(logits)]
        return float(_spreads(logits - expected).norm() / _spreads(expected).norm())

    def _passes(self, info: RunnerInfo) -> Iterator[list[Segment]]:
        """Yields the start-up check's batches: its tokens in chunks, each behind an unrelated sequence.

        So a model comes out wrong if it carries state outside the runner's caches, or ignores positions.
        """
        pool = min([info.block_count, *(spec.block_count for spec in info.windows)])
        spare_block = -(-PROBE_TOKENS // info.block_size)
        blocks = list(range(min(spare_block, pool)))
        length = min(PROBE_TOKENS, len(blocks) * info.block_size, info.max_context)
        has_room = spare_block < pool and info.step_tokens > 1
        stateless = StatePlan(source=None, position=0, saves=(), ring=0, keep_from=1)
        neighbours = [_segment(info, self._tokens[-1:], 0, [spare_block], stateless)] if has_room else []
        chunk = min(PROBE_TOKENS // 3, info.step_tokens - len(neighbours), info.max_logit_rows)
        saved = 0
        for start in range(0, length, chunk):
            # The state is saved one token into each chunk, so the next one replays the rest from the ring.
            plan = StatePlan(0 if saved else None, saved, ((start + 1, 0),), ring=0, keep_from=start + 1)
            saved = start + 1
            segment = _segment(info, self._tokens[start : min(start + chunk, length)], start, blocks, plan)
            segment.logit_offsets.extend(range(len(segment.tokens)))
            yield [*neighbours, segment]


def lone_segment(info: RunnerInfo, tokens: list[int]) -> Segment:
    """Builds a trial input for a runner: one whole sequence in the cache's first blocks, with no logits.

    It changes no recurrent state.
    """
    blocks = list(range(-(-len(tokens) // info.block_size)))
    return _segment(info, tokens, 0, blocks, StatePlan(None, 0, saves=(), ring=0, keep_from=len(tokens)))


def _segment(info: RunnerInfo, tokens: list[int], start: int, blocks: list[int], plan: StatePlan) -> Segment:
    return Segment(tokens, start, blocks, [], (blocks,) * len(info.windows), plan if info.recurrent else None)


@contextmanager
def _without_kernel_advice() -> Iterator[None]:
    """Hides transformers' warning that its recurrences are slow without a package, which no runner uses."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return "is falling back to its reference" not in record.getMessage()

    logger = logging.getLogger("transformers.integrations.hub_kernels")
    logger.addFilter(is_wanted)
    try:
        yield
    finally:
        logger.removeFilter(is_wanted)


def _run(runner: Runner, segments: list[Segment]) -> Tensor:
    return runner.logits(runner.forward(segments), None).to("cpu", torch.float32, copy=True)


def _spreads(logits: Tensor) -> Tensor:
    return (logits - logits.mean(-1, keepdim=True)).norm(dim=-1)


def _worst(*errors: float) -> float:
    """The largest of some errors, or NaN if any is NaN, which Python's `max` would hide."""
    return float(torch.tensor(errors).max())
