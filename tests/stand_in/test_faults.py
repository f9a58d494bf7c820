"""The stand-in catches each kind of mistake: planted in the engine's own code where that can hold one."""

import gc

import numpy as np
import pytest
import torch
import torch.distributed as dist

from formwork.engine import loading
from formwork.engine.gpu import transfer
from formwork.engine.gpu.graphs import Recorder
from formwork.engine.options import EngineOptions
from formwork.engine.parallel.cuts import Rank
from formwork.engine.parallel.group import Group
from formwork.engine.request import Request, SamplingParams
from formwork.engine.sampling.fused import choose_tokens
from tests import stand_in
from tests.engine.devices import KERNEL_DEVICE as CARD
from tests.engine.devices import NEEDS_STAND_IN
from tests.engine.models.saved import save_tiny_model
from tests.engine.scripted import generate

if stand_in.ACTIVE:
    from tests.stand_in import card, collectives, kernels

pytestmark = NEEDS_STAND_IN


@pytest.fixture
def caught(faults):
    """Asserts that the only faults so far have these words."""

    def check(words):
        assert faults and all(words in each for each in faults), faults
        faults.clear()

    return check


def ones(*shape, **settings):
    return torch.ones(*shape, device=CARD, **settings)


def pick(logits):
    """Launches the sampler's kernels, greedily."""
    return choose_tokens(logits, None, torch.zeros(len(logits), 6, device=CARD), truncates=False)


def captured(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda: ones(2) + torch.ones(2), RuntimeError, "same device"),
        (lambda: torch.cat([ones(2), torch.ones(2, device="cuda:1")]), RuntimeError, "same device"),
        (lambda: torch.ones(2)[ones(1).long()], RuntimeError, "indices should be"),
        (lambda: ones(2).normal_(generator=torch.Generator()), RuntimeError, "generator"),
        (lambda: ones(2, 2).long() @ ones(2, 2).long(), NotImplementedError, "addmm_cuda"),
        (lambda: ones(2).numpy(), TypeError, "to numpy"),
        (lambda: pick(torch.ones(1, 64)), ValueError, "cpu tensor"),
        (lambda: torch.cuda.set_device(torch.device("cuda")), ValueError, "specified index"),
    ],
)
def test_what_cuda_refuses_is_refused(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x[0]),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x.nonzero(),
        lambda x: x.repeat_interleave(x.long()),
        lambda x: x + torch.tensor([1.0], device=CARD),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_host_cannot_wait_in_a_capture_and_the_recorder_finds_that_beforehand(wait, mode):
    with mode():
        states = ones(2)
        with pytest.raises(RuntimeError, match="captur"):
            captured(lambda: wait(states))
        with pytest.raises(RuntimeError, match="synchronizing"):
            Recorder(CARD).capture(lambda: wait(states))


def test_a_capture_does_no_work_and_a_replay_runs_no_python():
    total, step = ones(1), [1]
    graph, result = captured(lambda: total.add_(step[0]) * 2)
    assert total.item() == 1 and result.isnan().item()
    step[0] = 100
    graph.replay()
    graph.replay()
    assert (total.item(), result.item()) == (3, 6)


def test_a_replay_overwrites_the_results_of_graphs_that_share_its_pool():
    recorder, states = Recorder(CARD), ones(1)
    first, second = recorder.capture(lambda: states + 1), recorder.capture(lambda: states + 2)
    result = first()
    assert result.item() == 2
    assert second().item() == 3 and result.isnan().item()


def test_a_graph_whose_input_was_replaced(caught):
    inputs = [ones(2)]
    graph, _ = captured(lambda: inputs[0] + 1)
    inputs[0] = ones(2)
    with pytest.raises(card.Fault):
        graph.replay()
    caught("freed since its capture")


def test_a_kernel_that_is_first_launched_in_a_capture(caught):
    logits = ones(1, 77)
    with pytest.raises(card.Fault):
        captured(lambda: pick(logits))
    caught("compiled during a capture")


def test_a_pointer_that_is_aligned_otherwise_is_another_variant(caught):
    logits = ones(2, 80)
    pick(logits[:1, :64])
    kernels.compiler.is_serving = True
    pick(logits[:, 16:])
    with pytest.raises(card.Fault):
        pick(logits[:, 1:65])
    caught("compiled while serving")


async def test_an_engine_that_does_not_warm_up(tmp_path, monkeypatch, caught):
    save_tiny_model("llama", tmp_path, num_hidden_layers=1)
    monkeypatch.setattr(loading, "warm_up", lambda *_: None)
    async with loading.load_engine(EngineOptions(model=str(tmp_path), step_tokens=4)) as engine:
        with pytest.raises(Exception, match="The engine died"):
            await generate(engine, Request([5], SamplingParams(), max_tokens=1))
    caught("compiled while serving")


def test_a_kernel_on_another_card_than_its_tensors(caught):
    with torch.cuda.device(1), pytest.raises(card.Fault):
        pick(ones(1, 64))
    caught("on another card")


def test_a_kernel_that_reads_past_its_tensor(caught):
    with pytest.raises(Exception, match="outside"):
        choose_tokens(ones(2, 64), None, torch.zeros(1, device=CARD), truncates=False)
    caught("reads outside its tensors")


def test_memory_that_nothing_wrote_holds_nan_and_a_full_card_has_no_more():
    assert torch.empty(3, dtype=torch.bfloat16, device=CARD).isnan().all()
    gc.collect()
    with card.setting(card.CARDS[0], "capacity", torch.cuda.memory_allocated() + 1000):
        held = ones(200)
        with pytest.raises(torch.OutOfMemoryError):
            ones(200)
        del held
        ones(200)


def test_a_result_that_is_read_before_its_copy_has_ended(monkeypatch):
    assert transfer.download(ones(2))().tolist() == [1, 1]
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda _: None)
    assert np.isnan(transfer.download(ones(2))()).all()


def upload_masks(buffer):
    bits = buffer.rows(1)
    return bits, buffer.upload(bits) + 1


def test_masks_that_are_refilled_before_their_copy_has_ended(caught):
    bits, _ = upload_masks(transfer.MaskBuffer(CARD, 64))
    bits[:] = 7
    with pytest.raises(card.Fault):
        torch.cuda.synchronize()
    caught("The host changed memory")


def test_masks_that_are_used_without_waiting_for_their_stream(monkeypatch, caught):
    monkeypatch.setattr(torch.cuda.Stream, "wait_stream", lambda *_: None)
    with pytest.raises(card.Fault):
        upload_masks(transfer.MaskBuffer(CARD, 64))
    caught("without waiting for the stream")


def test_masks_whose_memory_their_stream_may_reuse(monkeypatch, caught):
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    upload_masks(transfer.MaskBuffer(CARD, 64))
    caught("without record_stream")


def test_a_group_that_is_closed_while_a_graph_holds_its_collective(monkeypatch, caught):
    monkeypatch.setattr(collectives, "ABORT_SECONDS", 0)
    group, states = Group(dist.HashStore(), Rank(0, 1), CARD), ones(2)
    _graph = Recorder(CARD).capture(lambda: group.sum(states))
    with pytest.raises(card.Fault):
        group.close()
    caught("abort waits for graphs")
