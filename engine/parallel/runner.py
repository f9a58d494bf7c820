"""The runner of tensor-parallel rank 0, which has the other ranks repeat each call."""

import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol, cast, runtime_checkable

import torch
import torch.distributed as dist
from torch import Tensor

from formwork.engine.errors import ModelRefused
from formwork.engine.models.device import running_on
from formwork.engine.parallel.cuts import Rank
from formwork.engine.parallel.follower import Assignment, Call
from formwork.engine.parallel.followers import Followers, RankFailed
from formwork.engine.parallel.group import Group
from formwork.engine.protocols import Masks, OverlapRunner, Runner, RunnerInfo, Segment

Build = Callable[[Group], Runner]


@runtime_checkable
class _HoldsGraphs(Protocol):
    def close(self) -> None: ...


def rank_devices(first: torch.device, count: int) -> list[torch.device]:
    """Returns a device for each tensor-parallel rank: consecutive GPUs, from `first` on."""
    if first.type == "cpu":
        return [first] * count
    start, cards = first.index or 0, torch.cuda.device_count()
    if start + count > cards:
        raise ModelRefused(
            f"--tensor-parallel {count} needs cuda:{start} to cuda:{start + count - 1}, "
            f"and the last card that torch sees is cuda:{cards - 1}."
        )
    return [torch.device("cuda", start + number) for number in range(count)]


def start_ranks(devices: Sequence[torch.device], build_own: Build, build_other: Build) -> "ParallelRunner":
    """Starts all tensor-parallel ranks.

    `build_other` is pickled, and must run the same passes as `build_own`.
    """
    ranks = [Rank(number, len(devices)) for number in range(len(devices))]
    with TemporaryDirectory(prefix="formwork-ranks-") as folder:
        rendezvous = str(Path(folder, "store"))
        others = [Assignment(rendezvous, rank, devices[rank.number], build_other) for rank in ranks[1:]]
        followers = Followers(others, max(1, torch.get_num_threads() // len(ranks)))
        try:
            followers.answers()
            group = Group(dist.FileStore(rendezvous, len(ranks)), ranks[0], devices[0])
            followers.on_failure(lambda _: group.interrupt())
            own = build_own(group)
            infos = [own.info, *followers.answers()]
            _check_alike(infos)
        except BaseException as error:
            cause = followers.cause_of_error() if isinstance(error, Exception) else None
            followers.fail("Rank 0 did not start.")
            if cause:
                raise ModelRefused(cause) from error
            raise
    kind = _ParallelOverlapRunner if isinstance(own, OverlapRunner) else ParallelRunner
    return kind(own, _common_info(infos), group, followers)


class ParallelRunner:
    """Rank 0's runner, which has the other ranks repeat each call. Their processes end when it is freed."""

    def __init__(self, own: Runner, info: RunnerInfo, group: Group, followers: Followers) -> None:
        self.info, self.followers = info, followers
        self._own, self._group = own, group
        weakref.finalize(self, _close, followers, own, group)

    def forward(self, segments: Sequence[Segment]) -> Tensor:
        with self._in_step():
            self._share(segments, None)
            return self._own.forward(segments)

    def logits(self, hidden: Tensor, masks: Masks | None) -> Tensor:
        with self._in_step():
            if len(hidden):
                self._share(None, hidden)
            return self._own.logits(hidden, masks)

    def _share(self, segments: Sequence[Segment] | None, tensor: Tensor | None) -> None:
        sent = None if segments is None else list(map(_for_followers, segments))
        self.followers.send(Call(sent, None if tensor is None else (tensor.shape, tensor.dtype)))
        if tensor is not None:
            with running_on(self._group.device):
                self._group.broadcast(tensor)

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        """A context that fails all tensor-parallel ranks on an error, as they would be out of step."""
        try:
            yield
        except Exception as error:
            reason = (
                self.followers.cause_of_error() or f"Tensor-parallel rank 0 failed ({type(error).__name__})."
            )
            self.followers.fail(reason)
            raise RankFailed(reason) from error


class _ParallelOverlapRunner(ParallelRunner):
    def forward_after(self, segments: Sequence[Segment], sampled: Tensor | None) -> Tensor:
        with self._in_step():
            self._share(segments, sampled)
            return cast(OverlapRunner, self._own).forward_after(segments, sampled)


def _close(followers: Followers, own: Runner, group: Group) -> None:
    followers.close()
    if isinstance(own, _HoldsGraphs):
        own.close()
    group.close()


def _check_alike(infos: Sequence[RunnerInfo]) -> None:
    """Refuses ranks that run differently. One without a CUDA graph would sum tensors of another size."""
    if len(ways := sorted({re.sub(r"cuda:\d+", "its card", info.description) for info in infos})) > 1:
        raise ModelRefused(f"Tensor-parallel ranks must run alike, but one has {ways[0]}, and one {ways[1]}.")


def _common_info(infos: Sequence[RunnerInfo]) -> RunnerInfo:
    """Returns the smallest cache sizes among the tensor-parallel ranks, as each sized its own."""
    own = infos[0]
    recurrent = own.recurrent and replace(
        own.recurrent,
        slot_count=min(info.recurrent.slot_count for info in infos if info.recurrent),
        ring_count=min(info.recurrent.ring_count for info in infos if info.recurrent),
    )
    pools = zip(*(info.windows for info in infos), strict=True)
    return replace(
        own,
        description=f"{own.description}, on {len(infos)} tensor-parallel ranks",
        block_count=min(info.block_count for info in infos),
        windows=tuple(min(specs, key=lambda spec: spec.block_count) for specs in pools),
        recurrent=recurrent,
    )


def _for_followers(segment: Segment) -> Segment:
    """Copies a segment for the follower ranks, with only the images that lie in it, moved to the host."""
    if segment.images is None:
        return segment
    spans = tuple(
        replace(
            span, embeddings=span.embeddings.cpu(), deepstack=tuple(each.cpu() for each in span.deepstack)
        )
        for span in segment.image_spans
    )
    return segment._replace(images=replace(segment.images, spans=spans))
