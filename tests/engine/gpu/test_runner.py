"""The Triton runner against transformers' own forward pass, on tiny random models."""

from itertools import count

import pytest
import torch

from formwork.engine.gpu.build import build_cuda_runner
from formwork.engine.gpu.graphs import Recorder
from formwork.engine.gpu.runner import TritonRunner
from formwork.engine.models.decoder import PagedDecoder
from formwork.engine.models.lora import attach_adapters
from formwork.engine.models.parity import Reference
from formwork.engine.options import EngineOptions
from formwork.engine.protocols import Masks, SampleRow, Segment
from formwork.engine.request import SamplingParams
from formwork.engine.sampling import create_sampler
from formwork.engine.weights.modules import whole_model
from tests.engine.devices import KERNEL_DEVICE, KERNEL_DTYPES, NEEDS_KERNELS
from tests.engine.gpu.models import tiny_model
from tests.engine.models import tiny
from tests.engine.models.adapters import merged, random_adapter
from tests.engine.models.caches import Caches
from tests.engine.vision.cases import image_case

pytestmark = NEEDS_KERNELS

OPTIONS = EngineOptions(step_tokens=32, kv_cache_tokens=256)
FIRST, SECOND = list(range(3, 28)), list(range(3, 19)) + list(range(100, 104))


def assert_close(logits, expected):
    torch.testing.assert_close(logits.cpu(), expected, rtol=0, atol=5e-4)


def runner_for(model):
    return TritonRunner(PagedDecoder(model), OPTIONS)


def assert_follows_reference(model):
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
    passes = [
        [each._replace(window_blocks=(each.blocks,) * len(runner.info.windows)) for each in part]
        for part in passes
    ]
    # Every pass is launched before any logits are asked for.
    for hidden, rows in zip([runner.forward(segments) for segments in passes], expected, strict=True):
        torch.testing.assert_close(list(runner.logits(hidden, None)), rows, rtol=0, atol=2e-4)
    return runner


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("llama", {}), ("qwen3", {}), ("gemma2", {"sliding_window": 6, "attn_logit_softcapping": 0.5})],
)
def test_padded_passes_give_the_reference_logits(model_type, settings):
    description = assert_follows_reference(tiny_model(model_type, **settings)).info.description
    assert "7 graphs" in description


@pytest.mark.parametrize("name", ["gemma4", "lfm2", "qwen3_5", "nemotron_h"])
def test_windows_shared_kv_convolutions_and_recurrences(name):
    model = tiny.tiny_model(name)
    tokens, other = tiny.random_tokens(30), tiny.random_tokens(3, seed=1)
    expected, other_expected = (tiny.reference_logits(model, each) for each in (tokens, other))
    runner = runner_for(model.to(KERNEL_DEVICE))
    caches = Caches(runner)
    sequence = caches.sequence(tokens)
    assert_close(tiny.run(runner, sequence.next(23)), expected[:23])
    assert_close(tiny.run(runner, sequence.draft(tokens[23:26] + other[:2]))[:3], expected[23:26])
    sequence.roll_back(2)
    logits = tiny.run(runner, caches.sequence(other).next(), sequence.next())
    assert_close(logits, torch.cat([other_expected, expected[26:]]))


def test_a_placeholder_takes_its_token_from_the_device():
    runner = runner_for(tiny_model())
    sampled = torch.tensor([-1, 9, 7], dtype=torch.int32, device=KERNEL_DEVICE)

    def segments(first, second):
        return [Segment([5, first], 0, [0], [1]), Segment([second], 0, [1], [0])]

    assert torch.equal(runner.forward_after(segments(~2, ~0), sampled), runner.forward(segments(7, 0)))


def test_adapters_share_a_padded_pass():
    model, tokens = tiny.tiny_model("llama"), tiny.random_tokens(3)
    adapters = [random_adapter(model, ["q_proj", "down_proj"], seed) for seed in (0, 1)]
    models = [model, *(merged(model, adapter) for adapter in adapters)]
    expected = torch.cat([tiny.reference_logits(each, tokens) for each in models])
    attach_adapters(model.to(KERNEL_DEVICE), adapters)
    runner = TritonRunner(PagedDecoder(model), OPTIONS.model_copy(update={"lora": ["a=a", "b=b"]}))
    caches = Caches(runner)
    segments = [caches.sequence(tokens, adapter=adapter).next() for adapter in (None, 0, 1)]
    assert_close(tiny.run(runner, *segments), expected)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3_vl"])
async def test_a_prompt_with_an_image_and_the_tokens_after_it(name, tmp_path):
    case = await image_case(name, tmp_path, [(16, 24)])
    runner = runner_for(whole_model(case.checkpoint, KERNEL_DEVICE, torch.float32))
    sequence = Caches(runner).sequence(case.tokens, images=case.images)
    logits = [tiny.run(runner, sequence.next(count)) for count in (case.images.spans[0].end, None)]
    assert_close(torch.cat(logits), case.logits)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES[1:])
def test_half_precision_passes_the_start_up_check_with_a_cache_sized_from_free_memory(dtype):
    model = tiny_model(dtype=dtype)
    reference = Reference(model)
    runner = build_cuda_runner(PagedDecoder(model), EngineOptions(step_tokens=8, max_running=3), reference)
    assert runner.info.description.startswith("fused Triton layers")
    assert runner.info.block_count * runner.info.block_size == 3 * 512
    assert reference.error(runner) < reference.tolerance


def test_a_model_that_cannot_be_captured_runs_eagerly_and_says_so(caplog):
    # Dynamic RoPE reads the largest position back from the device.
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    assert_follows_reference(tiny_model(rope_parameters=rope))
    assert "7 of 7 sizes of pass can't be captured" in caplog.text


def test_a_size_that_cannot_be_captured_leaves_the_other_graphs(monkeypatch, caplog):
    capture, attempts, replays = Recorder.capture, count(), []

    def fail_once(recorder, run):
        if next(attempts) == 1:  # The second largest, of 24 tokens.
            raise RuntimeError("CUDA out of memory")
        graph = capture(recorder, run)
        return lambda: replays.append(None) or graph()

    monkeypatch.setattr(Recorder, "capture", fail_once)
    assert_follows_reference(tiny_model())
    assert "1 of 7 sizes" in caplog.text
    assert len(replays) == 3


def test_running_out_of_memory_is_a_memory_error_and_the_runner_goes_on():
    def exhaust(*_):
        raise torch.OutOfMemoryError

    model = tiny_model()
    runner = runner_for(model)
    hidden = runner.forward([Segment([5], 0, [0], [0])])
    with model.lm_head.register_forward_hook(exhaust), pytest.raises(MemoryError):
        runner.logits(hidden, None)
    assert runner.logits(hidden, None).isfinite().all()


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_launching_a_step_never_waits_for_the_device():
    runner = runner_for(tiny_model())
    sampler = create_sampler("triton", KERNEL_DEVICE, 200)
    masks = Masks(sampler.mask_buffer(1), [-1, 0])
    masks.bits[:] = [0, 1 << 8, 0, 0, 0, 0, 0]
    rows = [SampleRow(SamplingParams(top_p=0.9, logprobs=2, presence_penalty=1), 0.5, output=[4])] * 2
    torch.cuda.set_sync_debug_mode("error")
    try:
        hidden = runner.forward([Segment([5, 6, 7], 0, [0], [1, 2])])
        result = sampler.sample(runner.logits(hidden, masks), rows, masks)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result()[1].token == 40
