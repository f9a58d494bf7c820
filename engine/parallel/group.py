"""The ranks' collectives: NCCL between cards, and gloo on the CPU. Both stay on loopback."""

import os
import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions

from formwork.engine.parallel.cuts import Rank

TIMEOUT = timedelta(minutes=30)
"""The timeout of collectives.

It is long, as one rank may load slowly; a dead one is noticed by its process.
"""


class Group:
    """The process group of the tensor-parallel ranks.

    It is not torch's default group, which belongs to the program that Formwork may be a part of.
    """

    def __init__(self, store: dist.Store, rank: Rank, device: torch.device) -> None:
        """Joins the process group, and waits for all ranks to do so."""
        self.rank, self.device = rank, device
        self._aborting: threading.Thread | None = None
        self._backend = (_nccl if device.type == "cuda" else _gloo)(store, rank)
        self.sum(torch.zeros(1, device=device))  # NCCL connects at first use, which a graph can't hold.

    def sum(self, tensor: Tensor) -> Tensor:
        """All-reduce: sums a tensor over the ranks, in place if it is contiguous. All get the same bits."""
        tensor = tensor.contiguous()
        _run(self._backend.allreduce, dist.AllreduceOptions(), [tensor])
        return tensor

    def gather(self, tensor: Tensor) -> Tensor:
        """All-gather: every rank's tensor, stacked."""
        stacked = tensor.new_empty(self.rank.count, *tensor.shape)
        _run(self._backend._allgather_base, AllgatherOptions(), stacked.view(-1), tensor.reshape(-1))
        return stacked

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Broadcast: gives every tensor-parallel rank the tensor of rank 0."""
        tensor = tensor.contiguous()
        _run(self._backend.broadcast, dist.BroadcastOptions(), [tensor])
        return tensor

    def interrupt(self) -> None:
        """Aborts the NCCL collectives that would wait for a dead rank for ever. Any thread may call it.

        It returns at once. Since NCCL 2.26 an abort itself does not, while a graph holds a collective.
        Gloo needs none, as it sees its socket close.
        """
        if self.device.type == "cuda":
            aborting = threading.Thread(target=self._backend.abort, name="formwork-abort", daemon=True)
            aborting.start()
            self._aborting = aborting

    def close(self) -> None:
        """Shuts the process group down.

        Every graph that holds one of its collectives must be destroyed first.
        """
        if self._aborting:
            self._aborting.join()
        elif self.device.type == "cuda":
            self._backend.abort()


def _run(collective: Any, options: Any, *tensors: Any) -> None:
    options.asyncOp = False  # NCCL then queues it on the caller's stream, and the host does not wait.
    if (work := collective(*tensors, options)) is not None:
        work.wait()


def _gloo(store: dist.Store, rank: Rank) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], TIMEOUT
    return gloo(store, rank.number, rank.count, options)


def _nccl(store: dist.Store, rank: Rank) -> Any:
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = TIMEOUT
    return dist.ProcessGroupNCCL(store, rank.number, rank.count, options)
