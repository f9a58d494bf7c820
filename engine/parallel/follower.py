"""A tensor-parallel worker process, which repeats each of rank 0's calls on its own shard."""

import os
import select
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple, NoReturn, cast

import torch
import torch.distributed as dist

from formwork.engine.errors import ModelRefused, first_line, summary
from formwork.engine.models.device import running_on
from formwork.engine.parallel.cuts import Rank
from formwork.engine.parallel.group import Group
from formwork.engine.protocols import OverlapRunner, Runner, Segment


class Assignment(NamedTuple):
    """The first message to a follower rank.

    It answers None before it joins the group, then its `RunnerInfo`.
    """

    rendezvous: str
    """The path of the file through which the tensor-parallel ranks find each other."""
    rank: Rank
    device: torch.device
    build: Callable[[Group], Runner]


class Call(NamedTuple):
    segments: list[Segment] | None
    """The batch that a tensor-parallel worker is to run. None asks it for logits."""
    tensor: tuple[torch.Size, torch.dtype] | None
    """The shape and type of the tensor that rank 0 broadcasts next: hidden states, or sampled tokens."""


class Failure(NamedTuple):
    """The message with which a follower rank reports the error that ends it."""

    reason: str
    refused: bool


def main() -> NoReturn:
    leader = Connection(0)
    threading.Thread(target=_exit_with_leader, daemon=True).start()
    try:
        _follow(leader)
    except (EOFError, ConnectionError):
        os._exit(0)
    except Exception as error:
        refused = isinstance(error, ModelRefused)
        if not refused:
            traceback.print_exc()
        with suppress(OSError):
            leader.send(Failure(first_line(error) if refused else summary(error), refused))
    os._exit(1)  # An orderly exit would wait for collectives that can never end.


def _follow(leader: Connection) -> NoReturn:
    rendezvous, rank, device, build = leader.recv()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    leader.send(None)
    group = Group(dist.FileStore(rendezvous, rank.count), rank, device)
    runner = build(group)
    leader.send(runner.info)
    while True:
        segments, coming = leader.recv()
        with running_on(device):
            tensor = coming and group.broadcast(torch.empty(coming[0], dtype=coming[1], device=device))
        if segments is None:
            runner.logits(tensor, None)
        elif tensor is None:
            runner.forward(segments)
        else:
            cast(OverlapRunner, runner).forward_after(segments, tensor)


def _exit_with_leader() -> None:
    """Exits a follower's process when rank 0 has gone, whatever its main thread is waiting for."""
    hangup = select.poll()
    hangup.register(0, select.POLLHUP)
    hangup.poll()
    os._exit(0)
