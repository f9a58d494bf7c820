"""NCCL's process group, over gloo on loopback. Its collectives are work on a stream, as NCCL's are."""

import sys
import time
from functools import partial
from types import SimpleNamespace

from torch.utils._pytree import tree_leaves

from formwork.engine.parallel.cuts import Rank
from formwork.engine.parallel.group import _gloo
from tests.stand_in.card import allocation_of, fault, plain_torch, thread
from tests.stand_in.graphs import live_graphs

ABORT_SECONDS = 30


class ProcessGroupNCCL:
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        self._gloo = _gloo(store, Rank(rank, size))
        self._is_connected = False
        if (coverage := sys.modules.get("coverage")) and (measuring := coverage.Coverage.current()):
            measuring.save()  # A rank's process is killed in the end.

    def __getattr__(self, name):
        return partial(self._queue, getattr(self._gloo, name))

    def abort(self):
        """Aborts the group. As in NCCL 2.26, that waits until every graph with a collective is destroyed."""
        deadline = time.monotonic() + ABORT_SECONDS
        while any(self in graph.groups for graph in live_graphs):
            if time.monotonic() > deadline:
                raise fault("NCCL's abort waits for graphs that nothing destroys.")
            time.sleep(0.01)

    def _queue(self, collective, *arguments):
        *tensors, options = arguments
        allocations = list(map(allocation_of, tree_leaves(tensors)))
        if not all(allocations):
            raise RuntimeError("No backend type associated with device type cpu")
        if not all(tensor.is_contiguous() for tensor in tree_leaves(tensors)):
            raise ValueError("Tensors must be contiguous")

        def run(*tensors):
            with plain_torch():
                collective(*tensors, options).wait()

        moment = allocations[0].card.stream.queue(allocations)
        if thread.capture:
            if not self._is_connected:
                raise fault("NCCL connects during a capture.")
            thread.capture.groups.add(self)
            thread.capture.record(run, (tensors, {}))
        elif not thread.rehearsing:
            run(*tensors)
            allocations[0].written = moment
        self._is_connected = True
