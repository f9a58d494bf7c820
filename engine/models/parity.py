"""The start-up check that a runner computes what the model's stock forward pass does."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers import PreTrainedModel

from formwork.engine.cache.specs import StatePlan
from formwork.engine.protocols import Runner, RunnerInfo, Segment
from formwork.engine.weights.skeleton import holds_experts

PROBE_TOKENS = 12
TOLERANCES = {torch.float32: 0.01, torch.float16: 0.03, torch.bfloat16: 0.15}
"""Well above the rounding noise of each type, as a share of the logits' spread."""
EXPERTS_TOLERANCE = 0.1
"""Rounding can tip a router to another expert."""


class Reference:
    """The stock logits of a few tokens. Take it before a runner alters the model."""

    @torch.no_grad()
    def __init__(self, model: PreTrainedModel) -> None:
        vocab_size = model.get_input_embeddings().num_embeddings
        tokens = torch.randint(vocab_size, (PROBE_TOKENS,), generator=torch.Generator().manual_seed(0))
        self._tokens = tokens.tolist()
        with _without_kernel_advice():
            logits = model(input_ids=tokens[None].to(model.device), use_cache=False).logits[0]
        self._logits = logits.float().cpu()
        self.tolerance = TOLERANCES[logits.dtype if model.device.type == "cpu" else model.dtype]
        if any(holds_experts(module) for module in model.modules()):
            self.tolerance = max(self.tolerance, EXPERTS_TOLERANCE)

    def error(self, runner: Runner) -> float:
        """How far the runner is off, as a share of the logits' spread. It overwrites the first blocks.

        The tokens run in chunks, each behind an unrelated sequence, so that a model which carries state
        from token to token outside the runner's caches, or ignores the given positions, comes out wrong.
        """
        info = runner.info
        pool = min([info.block_count, *(spec.block_count for spec in info.windows)])
        spare_block = -(-PROBE_TOKENS // info.block_size)
        blocks = list(range(min(spare_block, pool)))
        length = min(PROBE_TOKENS, len(blocks) * info.block_size, info.max_context)
        has_room = spare_block < pool and info.step_tokens > 1
        stateless = StatePlan(source=None, position=0, saves=(), ring=0, keep_from=1)
        neighbours = [_segment(info, self._tokens[-1:], 0, [spare_block], stateless)] if has_room else []
        chunk = min(PROBE_TOKENS // 3, info.step_tokens - len(neighbours), info.max_logit_rows)
        parts, saved = [], 0
        for start in range(0, length, chunk):
            # The state is saved one token into each chunk, so the next one replays the rest from the ring.
            plan = StatePlan(0 if saved else None, saved, ((start + 1, 0),), ring=0, keep_from=start + 1)
            saved = start + 1
            segment = _segment(info, self._tokens[start : min(start + chunk, length)], start, blocks, plan)
            segment.logit_offsets.extend(range(len(segment.tokens)))
            hidden = runner.forward([*neighbours, segment])
            parts.append(runner.logits(hidden, None).to("cpu", torch.float32, copy=True))
        expected = self._logits[:length]
        return float(_spread(torch.cat(parts) - expected) / _spread(expected))


def lone_segment(info: RunnerInfo, tokens: list[int]) -> Segment:
    """A whole sequence in the first blocks, with no logit rows. It changes no recurrent state."""
    blocks = list(range(-(-len(tokens) // info.block_size)))
    return _segment(info, tokens, 0, blocks, StatePlan(None, 0, saves=(), ring=0, keep_from=len(tokens)))


def _segment(info: RunnerInfo, tokens: list[int], start: int, blocks: list[int], plan: StatePlan) -> Segment:
    return Segment(tokens, start, blocks, [], (blocks,) * len(info.windows), plan if info.recurrent else None)


@contextmanager
def _without_kernel_advice() -> Iterator[None]:
    """The stock recurrences warn once that they are slow without a package, which no runner would use."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return "is falling back to its reference" not in record.getMessage()

    logger = logging.getLogger("transformers.integrations.hub_kernels")
    logger.addFilter(is_wanted)
    try:
        yield
    finally:
        logger.removeFilter(is_wanted)


def _spread(logits: Tensor) -> Tensor:
    return (logits - logits.mean(-1, keepdim=True)).norm()
