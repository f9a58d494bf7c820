"""Ranks as threads, joined by gloo. It takes CUDA tensors too, so one card can hold them all."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from threading import Lock
from unittest.mock import patch

import torch
import torch.distributed as dist

from formwork.engine.parallel import group
from formwork.engine.parallel.checkpoint import ShardedCheckpoint
from formwork.engine.parallel.cuts import Rank
from tests.engine.weights.memory import MemoryCheckpoint


def on_ranks(model, count, work):
    """The results of `work(shard, group)`.

    Ranks take turns between collectives: neither Triton's interpreter nor building a model is thread-safe.
    """
    store, whole, turn = dist.HashStore(), MemoryCheckpoint(model), Lock()

    def out_of_turn(wait):
        def call(*arguments):
            turn.release()
            try:
                return wait(*arguments)
            finally:
                turn.acquire()

        return call

    def run(rank):
        with turn:
            return work(ShardedCheckpoint(whole, rank), group.Group(store, rank, torch.device("cpu")))

    patches = {name: out_of_turn(getattr(group, name)) for name in ("_run", "_gloo")}
    with patch.multiple(group, TIMEOUT=timedelta(minutes=2), **patches), ThreadPoolExecutor(count) as threads:
        return list(threads.map(run, [Rank(number, count) for number in range(count)]))
