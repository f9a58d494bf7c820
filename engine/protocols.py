"""The interfaces of the model runner and the sampler, as the scheduler uses them.

All their calls are made from one thread, in order.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from formwork.engine.cache.specs import RecurrentSpec, StatePlan, WindowSpec
from formwork.engine.events import Logprobs
from formwork.engine.images import ImageSpan, PromptImages
from formwork.engine.request import SamplingParams
from formwork.grammar.protocols import Bitmask


@dataclass(frozen=True)
class RunnerInfo:
    description: str
    """A description of the runner's kernels, device and precision, for the start-up message."""
    vocab_size: int
    max_context: int
    block_size: int
    block_count: int
    """The number of KV cache blocks for the layers with full attention."""
    step_tokens: int
    """The most tokens that one pass may hold."""
    max_logit_rows: int
    """The most logit rows that one pass may ask for."""
    windows: tuple[WindowSpec, ...] = ()
    recurrent: RecurrentSpec | None = None
    idle_limit: int | None = None
    """How many KV blocks the prefix cache keeps until prompts show a use for more. None for all."""


class Segment(NamedTuple):
    """One sequence's input to a batched forward pass: its new tokens, and where its KV is cached."""

    tokens: list[int]
    start: int
    """The position of the segment's first token in its sequence.

    Earlier positions have their KV in `blocks`.
    """
    blocks: list[int]
    """The sequence's KV blocks, perhaps with spare ones.

    Position `p` lives in `blocks[p // block_size]`, at `p % block_size`. A list that an earlier pass was
    given has not changed since, except to grow.
    """
    logit_offsets: list[int]
    """The indexes of a segment's tokens whose next-token logits are wanted, ascending. There may be none."""
    window_blocks: tuple[list[int], ...] = ()
    """The sequence's block table in each sliding window's pool."""
    state: StatePlan | None = None
    """What the pass does with the sequence's recurrent state, if the runner has recurrent layers."""
    adapter: int | None = None
    """The index of the sequence's LoRA adapter in `EngineOptions.adapters`. None is the base model."""
    images: PromptImages | None = None
    """The encoded images of the sequence's whole prompt, even if this pass has only a chunk of it."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def image_spans(self) -> list[ImageSpan]:
        """Returns the spans of images that have tokens in this segment."""
        return (
            [span for span in self.images.spans if span.overlaps(self.start, self.end)] if self.images else []
        )


class Masks(NamedTuple):
    bits: Bitmask
    """The token masks on the host. Several logit rows may share one."""
    rows: list[int]
    """For each logit row, the index of its token mask in `bits`, or -1 if it is unconstrained."""


class Runner(Protocol):
    @property
    def info(self) -> RunnerInfo: ...

    def forward(self, segments: Sequence[Segment]) -> Tensor:
        """Store every token's KV, and return the hidden states of the logit rows, in order.

        Each layer stores the KV of all segments before it attends, so that a segment may read blocks
        which another fills in the same pass. The result stays valid across later passes.
        Raises `MemoryError` where a smaller pass might succeed.
        """

    def logits(self, hidden: Tensor, masks: Masks | None) -> Tensor:
        """Computes logits of shape (rows, vocab_size), valid until the next call.

        Masked ones may hold anything.
        """


@runtime_checkable
class OverlapRunner(Protocol):
    """A runner whose passes queue on a device, so one can start before the last one's tokens are read."""

    def forward_after(self, segments: Sequence[Segment], sampled: Tensor | None) -> Tensor:
        """Runs a forward pass whose inputs may be tokens that the last pass sampled, still on the device.

        The placeholder `~row` stands for `sampled[row]`. A negative sample may be replaced with any token.
        """


@dataclass(slots=True)
class SampleRow:
    sampling: SamplingParams
    uniform: float
    """The random number in [0, 1) that picks the token, by inverse CDF over the kept tokens by id."""
    prompt: Sequence[int] = ()
    """The prompt's tokens, for the sampler's penalties. Like `output`, it is empty if there are none."""
    output: Sequence[int] = ()
    banned: Sequence[int] = ()
    fixed: int | None = None
    """A forced token, which the sampler returns with its logprobs instead of sampling one."""
    measures_mask: bool = False
    """Whether the sampler reports the legal tokens' total probability. It needs logprobs and all logits."""


NO_LEGAL_TOKEN = -1
BAD_LOGITS = -2
"""A sampler's result when a legal token's logit was NaN or +inf, or all of them were -inf."""


@dataclass(slots=True)
class Sample:
    token: int
    """The sampled token's id, or `NO_LEGAL_TOKEN`, or `BAD_LOGITS`."""
    logprobs: Logprobs | None = None


class Sampler(Protocol):
    @property
    def sampled(self) -> Tensor | None:
        """The latest sampled tokens, as int32 on the device. A forced token may be missing from them."""

    def mask_buffer(self, rows: int) -> Bitmask:
        """Reused host memory of shape (rows, words) to fill masks in. Any thread may ask for it."""

    def sample(
        self, logits: Tensor, rows: Sequence[SampleRow], masks: Masks | None
    ) -> Callable[[], list[Sample]]:
        """Starts sampling, which may overwrite `logits`.

        Returns a function that waits for it, on any thread.
        """
