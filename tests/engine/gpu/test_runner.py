"""The Triton runner against transformers' own forward pass, on tiny random models."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from formwork.engine.gpu.build import build_cuda_runner
from formwork.engine.gpu.graphs import Recorder
from formwork.engine.gpu.runner import TritonRunner
from formwork.engine.models.decoder import PagedDecoder
from formwork.engine.models.parity import Reference
from formwork.engine.options import EngineOptions
from formwork.engine.protocols import Masks, SampleRow, Segment
from formwork.engine.request import SamplingParams
from formwork.engine.sampling import create_sampler
from tests.engine.devices import INTERPRETED, KERNEL_DEVICE, KERNEL_DTYPES, NEEDS_KERNELS
from tests.engine.gpu.models import tiny_model

pytestmark = NEEDS_KERNELS

OPTIONS = EngineOptions(step_tokens=32, kv_cache_tokens=256)
FIRST, SECOND = list(range(3, 28)), list(range(3, 19)) + list(range(100, 104))


def runner_for(model):
    return TritonRunner(PagedDecoder(model), OPTIONS)


def assert_follows_stock(model):
    with torch.no_grad():
        first, second = (model(torch.tensor([ids], device=model.device)).logits[0] for ids in (FIRST, SECOND))
    runner = runner_for(model)
    passes = [
        # The second sequence reads a block that the first fills in this same pass.
        [Segment(SECOND[16:18], 16, [5, 0], [1]), Segment(FIRST[:19], 0, [5, 2], [0, 18])],
        [Segment(FIRST[19:21], 19, [5, 2], [])],
        [Segment(FIRST[21:24], 21, [5, 2, 9], [1, 2]), Segment(SECOND[18:], 18, [5, 0], [1])],
        [Segment(FIRST[24:], 24, [5, 2], [0])],
    ]
    expected = [[second[17], first[0], first[18]], [], [first[22], first[23], second[19]], [first[24]]]
    # Every pass is launched before any logits are asked for, as with several batches in flight.
    for hidden, rows in zip([runner.forward(segments) for segments in passes], expected, strict=True):
        torch.testing.assert_close(list(runner.logits(hidden, None)), rows, rtol=0, atol=2e-4)
    return runner


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("llama", {}), ("qwen3", {}), ("gemma2", {"sliding_window": 6, "attn_logit_softcapping": 0.5})],
)
def test_padded_passes_give_the_stock_logits(model_type, settings):
    assert "7 graphs" in assert_follows_stock(tiny_model(model_type, **settings)).info.description


@pytest.mark.parametrize("dtype", KERNEL_DTYPES[1:])
def test_half_precision_passes_the_start_up_check_with_a_cache_sized_from_free_memory(dtype):
    model = tiny_model(dtype=dtype)
    reference = Reference(model)
    runner = build_cuda_runner(PagedDecoder(model), EngineOptions(step_tokens=8, max_running=3))
    assert isinstance(runner, TritonRunner)
    assert runner.info.block_count * runner.info.block_size == 3 * 512
    assert reference.error(runner) < reference.tolerance


def test_a_model_that_cannot_be_captured_runs_eagerly_and_says_so(monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("called a synchronizing CUDA operation")

    if INTERPRETED:
        monkeypatch.setattr(Recorder, "capture", fail)
    # Dynamic RoPE reads the largest position back from the device.
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    assert "no graphs" in assert_follows_stock(tiny_model(rope_parameters=rope)).info.description
    assert "can't be captured" in caplog.text


def test_running_out_of_memory_is_a_memory_error_and_the_runner_goes_on():
    def exhaust(*_):
        raise torch.OutOfMemoryError

    model = tiny_model()
    runner = runner_for(model)
    hidden = runner.forward([Segment([5], 0, [0], [0])])
    with model.lm_head.register_forward_hook(exhaust), pytest.raises(MemoryError):
        runner.logits(hidden, None)
    assert runner.logits(hidden, None).isfinite().all()


class ForbidReads(TorchDispatchMode):
    """Fails on the operations that make the host wait for a value."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        assert name not in {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "masked_select", "equal"}
        return operation(*args, **kwargs or {})


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_launching_a_step_never_waits_for_the_device():
    runner = runner_for(tiny_model())
    sampler = create_sampler("triton", KERNEL_DEVICE, 200)
    masks = Masks(sampler.mask_buffer(1), [-1, 0])
    masks.bits[:] = [0, 1 << 8, 0, 0, 0, 0, 0]
    rows = [SampleRow(SamplingParams(top_p=0.9, logprobs=2, presence_penalty=1), 0.5, output=[4])] * 2
    if not INTERPRETED:
        torch.cuda.set_sync_debug_mode("error")
    try:
        with ForbidReads():
            hidden = runner.forward([Segment([5, 6, 7], 0, [0], [1, 2])])
            result = sampler.sample(runner.logits(hidden, masks), rows, masks)
    finally:
        if not INTERPRETED:
            torch.cuda.set_sync_debug_mode("default")
    assert result()[1].token == 40
