"""CUDA graphs. A capture records work and does none, and a replay does what was recorded."""

import weakref
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.stand_in.card import (
    Stream,
    allocation_of,
    fault,
    host,
    plain_torch,
    poison,
    setting,
    storage_of,
    thread,
)

live_graphs = weakref.WeakSet()


class Pool:
    """Memory that graphs share: a replay may overwrite whatever any of them has returned."""

    def __init__(self):
        self.results = weakref.WeakSet()


class Address(NamedTuple):
    """Where a tensor lay. Like a pointer, it does not keep the memory allocated."""

    storage: weakref.ref
    nbytes: int
    dtype: torch.dtype
    layout: tuple


class Graph:
    def __init__(self):
        self.pool = self.stream = None
        self.groups = set()
        """The process groups whose collectives it holds."""
        self._nodes = []
        self._outside = {}

    def record(self, work, arguments, results=None):
        """Records an operation in the graph, with its arguments and the tensors that it returned."""
        if thread.card.stream is not self.stream:
            raise fault("Work on another stream is missing from the graph that is being captured.")
        with plain_torch():
            self._nodes.append((work, *tree_map_only(Tensor, self._address, (arguments, results))))

    def replay(self):
        storages = [storage() for storage in self._outside.values()]
        if any(storage is None for storage in storages):
            raise fault("A graph uses a tensor that has been freed since its capture.")
        moment = self.stream.card.stream.queue([storage.allocation for storage in storages])
        if thread.rehearsing:
            return
        temporaries = {}

        def tensor_at(address):
            if (storage := address.storage()) is None:
                if (key := id(address.storage)) not in temporaries:
                    temporaries[key] = torch.UntypedStorage(address.nbytes)
                    poison(temporaries[key])
                storage = temporaries[key]
            return torch.empty(0, dtype=address.dtype).set_(storage, *address.layout)

        with plain_torch(), torch.inference_mode():
            for storage in self.pool.results:
                poison(storage)
                storage.allocation.written = moment
            for work, arguments, results in self._nodes:
                (args, kwargs), results = _map_addresses(tensor_at, (arguments, results))
                found = work(*args, **kwargs)
                if results is not None:
                    for result, value in zip(tree_leaves(results), tree_leaves(found), strict=True):
                        result.copy_(value)

    def _address(self, tensor):
        if not (allocation := allocation_of(tensor)):
            return tensor.clone()  # A number on the host is frozen into the launch.
        # Python gives an object one weak reference, which so stands for the storage after its end too.
        reference = weakref.ref(storage := storage_of(tensor))
        if allocation.pool is self.pool:
            self.pool.results.add(storage)
        else:
            self._outside[id(reference)] = reference
        layout = (tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
        return Address(reference, allocation.nbytes, tensor.dtype, layout)


def _map_addresses(function, tree):
    return tree_map_only(Address, function, tree, is_leaf=lambda node: isinstance(node, Address))


@contextmanager
def capture(graph, pool=None, stream=None, capture_error_mode="global"):
    """The stand-in for `torch.cuda.graph`."""
    thread.card.synchronize()
    graph.pool, graph.stream = pool or Pool(), stream or Stream()
    live_graphs.add(graph)
    with graph.stream, setting(thread, "capture", graph):
        yield
    host.clock[graph.stream] = graph.stream.clock[graph.stream]  # None of that work was queued.
    with plain_torch():
        for storage in graph.pool.results:
            poison(storage)
