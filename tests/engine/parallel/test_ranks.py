"""Ranks as the processes that they are in a server."""

import asyncio
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from formwork.engine.errors import ModelRefused, Unavailable
from formwork.engine.gpu.graphs import Recorder
from formwork.engine.loading import load_engine
from formwork.engine.options import EngineOptions
from formwork.engine.parallel.cuts import Rank
from formwork.engine.parallel.group import Group
from formwork.engine.parallel.runner import start_ranks
from formwork.engine.protocols import Segment
from formwork.engine.request import Request, SamplingParams
from formwork.grammar.constraints import Regex
from tests.engine.devices import needs_cards
from tests.engine.models.tiny import IMAGE_TOKEN
from tests.engine.parallel.summing import SummingRunner
from tests.engine.scripted import generate
from tests.engine.vision.cases import Noise, save_multimodal_model

CPU = torch.device("cpu")


def followers():
    return [child for child in psutil.Process().children() if "parallel.follower" in str(child.cmdline())]


async def replies(engine):
    prompt, images = await engine.vision.encode([5, IMAGE_TOKEN, *range(6, 40)], [Noise(16, 24)])
    requests = [
        Request(prompt, SamplingParams(temperature=0, logprobs=0), max_tokens=6, images=images),
        Request([7, 8], SamplingParams(seed=1, logprobs=0), Regex("[a-f]{4} and then [g-m]{4}")),
    ]
    results = await asyncio.gather(*(generate(engine, request) for request in requests))
    tokens = [token for result in results for token in result.tokens]
    return [token.id for token in tokens], [token.logprobs.chosen for token in tokens]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cards(2))])
async def test_two_processes_reply_as_one_does_and_the_engine_ends_with_either(tmp_path, device):
    save_multimodal_model("qwen3_vl", tmp_path)
    options = EngineOptions(
        model=str(tmp_path), device=device, dtype="float32", fused=False, kv_cache_tokens=256, step_tokens=32
    )
    async with load_engine(options) as engine:
        expected_ids, expected_logprobs = await replies(engine)

    async with load_engine(options.model_copy(update={"tensor_parallel": 2})) as engine:
        ids, logprobs = await replies(engine)
        assert ids == expected_ids
        assert logprobs == pytest.approx(expected_logprobs, abs=1e-3)
        (follower,) = followers()
        assert {socket.laddr.ip for socket in follower.net_connections()} == {"127.0.0.1"}

        stream = await engine.submit(Request([5], max_tokens=250, ignore_eos=True))
        with pytest.raises(Unavailable, match=r"rank 1 died \(Killed\)"):
            async for _ in stream:
                if follower.is_running():
                    follower.kill()
        assert not engine.healthy


def test_every_rank_gets_each_call_and_none_outlives_the_runner(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=":")
    runner = start_ranks([CPU, CPU], SummingRunner, SummingRunner)
    assert runner.info.block_count == 19
    assert runner.forward([Segment([1], 4, [0], [])]).tolist() == [8]
    assert runner.forward_after([], torch.tensor([3, 5], dtype=torch.int32)).tolist() == [6, 10]
    del runner
    assert not followers()


def test_a_rank_that_cannot_start_is_the_reason_that_none_does():
    with pytest.raises(ModelRefused, match=r"^Tensor-parallel rank 1 died \(TypeError: .*\)\.$"):
        start_ranks([CPU, CPU], lambda group: group.sum(torch.ones(1)), build_other=int)
    assert not followers()


@pytest.mark.parametrize("device", [pytest.param(torch.device("cuda", 0), marks=needs_cards(1))], ids=str)
def test_a_graph_can_hold_nccls_collectives(device):
    """A group of one makes every call that a larger one does."""
    group, states = Group(dist.HashStore(), Rank(0, 1), device), torch.zeros(2, 8, device=device)
    replay = Recorder(device).capture(lambda: group.gather(group.sum(group.broadcast(states + 1))))
    states.fill_(2)
    assert torch.equal(replay().cpu(), torch.full((1, 2, 8), 3.0))
    group.interrupt()  # With the graph alive, as when another rank dies.
    del replay
    group.close()
