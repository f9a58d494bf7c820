"""How many launches a layer takes: what one more layer adds to a pass."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

from formwork.engine.gpu.packed.loading import packed_model
from formwork.engine.gpu.runner import TritonRunner
from formwork.engine.models.decoder import PagedDecoder
from formwork.engine.protocols import Segment
from formwork.engine.weights.modules import whole_model
from tests.engine.devices import INTERPRETED, NEEDS_GPU
from tests.engine.gpu.models import OPTIONS, fused_runner, tiny_model
from tests.engine.models import tiny
from tests.engine.models.caches import Caches
from tests.engine.weights.memory import MemoryCheckpoint

pytestmark = pytest.mark.skipif(INTERPRETED, reason="the interpreter replaces the launcher")

MOST_LAUNCHES = 14
LAUNCHES_A_PASS = {
    "llama3": 37,
    "granite": 38,
    "gemma2": 38,
    "gemma3": 47,
    "gemma4": 90,
    "gemma4_moe": 71,
    "gemma4_unified": 47,
    "gpt_oss": 44,
    "phi3": 37,
    "qwen3_moe": 45,
    "qwen3_5_moe": 86,
    "lfm2_moe": 56,
    "granite4_h": 65,
    "nemotron_h": 45,
    "ministral3": 37,
}
"""The expected number of launches in a pass of each tiny model."""
PASS = [Segment([5], 20, [0, 1], [0]), Segment([6, 7], 0, [2], [1])]


class Launches(TorchDispatchMode):
    """Notes torch's operations, but for those that only allocate or give a view."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        is_new = storages(result) - storages((args, kwargs))
        if (operation._schema.is_mutable or is_new) and "empty" not in operation.__name__:
            self.names.append(operation.__name__)
        return result


def storages(values):
    return {each.untyped_storage().data_ptr() for each in tree_leaves(values) if type(each) is torch.Tensor}


@pytest.fixture
def count_launches(monkeypatch):
    """Counts a pass's launches. Triton's kernels are noted, and not run."""
    launches = Launches()
    monkeypatch.setattr(JITFunction, "run", lambda kernel, *_, **__: launches.names.append(kernel.__name__))
    monkeypatch.setattr("formwork.engine.gpu.packed.loading._Packer._check", lambda *_: None)

    def count(runner, segments=PASS):
        launches.names.clear()
        with launches:
            runner.forward(segments)
        return len(launches.names)

    return count


def launches_a_layer(count, build, model_type, precision=None, device="cpu"):
    counts = []
    for layers in 1, 2:
        checkpoint = MemoryCheckpoint(tiny_model(model_type, device="cpu", num_hidden_layers=layers))
        counts.append(count(build(packed_model(checkpoint, torch.device(device), torch.bfloat16, precision))))
    return counts[1] - counts[0]


@pytest.mark.parametrize("precision", [None, "int4"])
@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_a_fused_layer(count_launches, model_type, precision):
    assert launches_a_layer(count_launches, fused_runner, model_type, precision) == 11 <= MOST_LAUNCHES


@pytest.mark.parametrize("name", LAUNCHES_A_PASS)
def test_no_family_takes_more_launches(count_launches, name):
    model = whole_model(MemoryCheckpoint(tiny.tiny_model(name)), torch.device("cpu"), torch.bfloat16)
    caches = Caches(runner := fused_runner(model))
    segments = [caches.sequence(tokens).next() for tokens in ([5], [6, 7])]
    assert 0 < count_launches(runner, segments) <= LAUNCHES_A_PASS[name]


def test_an_unfused_layer_would_fail_the_count(count_launches):
    build = lambda model: TritonRunner(PagedDecoder(model), OPTIONS)  # noqa: E731
    assert launches_a_layer(count_launches, build, "llama") > 2 * MOST_LAUNCHES


@pytest.mark.parametrize("model_type", [pytest.param(name, marks=NEEDS_GPU) for name in ("llama", "qwen3")])
def test_a_fused_layer_by_the_profiler(model_type):
    def count(runner):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            runner.forward(PASS)
            torch.cuda.synchronize()
        return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())

    assert 0 < launches_a_layer(count, fused_runner, model_type, device="cuda") <= MOST_LAUNCHES
