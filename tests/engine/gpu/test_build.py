"""Choosing a GPU's runner, with the memory that the device reports scripted."""

from types import SimpleNamespace

import pytest
import torch

from formwork.engine.errors import ModelRefused
from formwork.engine.gpu import build
from formwork.engine.gpu.memory import with_default_max_running
from formwork.engine.gpu.support import triton_obstacle
from formwork.engine.loading import build_runner
from formwork.engine.models.decoder import PagedDecoder
from formwork.engine.models.parity import Reference
from formwork.engine.models.runner import GenericRunner
from formwork.engine.options import EngineOptions
from formwork.server.settings import EngineSettings
from tests.engine.gpu.models import tiny_model
from tests.engine.weights.memory import MemoryCheckpoint

GIB = 2**30


@pytest.mark.parametrize(
    ("gibibytes", "given", "running"),
    [
        (8, {}, 64),
        (23.6, {}, 96),
        (79.2, {}, 256),
        (23.6, {"tensor_parallel": 2}, 188),
        (79.2, {"max_running": 64}, 64),
    ],
)
def test_a_larger_card_runs_more_sequences_unless_told_otherwise(monkeypatch, gibibytes, given, running):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gibibytes * GIB)
    )
    options = EngineSettings(**given).engine_options()
    assert with_default_max_running(options, torch.device("cuda", 0)).max_running == running
    assert with_default_max_running(options, torch.device("cpu")).max_running == 64


def test_without_the_kernels_the_generic_runner_serves_with_a_cache_sized_for_the_device(monkeypatch, caplog):
    def spare(device, options, logits, largest_pass, largest_head):
        largest_pass()
        return 400 * 512  # A token of this model takes 512 bytes.

    monkeypatch.setattr(build, "spare_device_bytes", spare)
    monkeypatch.setattr(build, "triton_obstacle", lambda _: None)
    model = tiny_model(device="cpu")
    reference, decoder = Reference(model), PagedDecoder(model)
    monkeypatch.setattr("formwork.engine.gpu.attention._MAX_DIM", 8)
    runner = build.build_cuda_runner(decoder, EngineOptions(), reference)
    assert "heads are wider than 8" in caplog.text
    assert runner.info.block_count * runner.info.block_size == 400
    assert reference.error(runner) < reference.tolerance


def test_a_model_that_does_not_fit_is_refused_with_the_flag_to_lower(monkeypatch):
    def exhaust(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(build, "spare_device_bytes", exhaust)
    model = tiny_model(device="cpu")
    reference = Reference(model)
    with pytest.raises(ModelRefused, match="--kv-cache-tokens"):
        build.build_cuda_runner(PagedDecoder(model), EngineOptions(), reference)


def test_rounding_is_refused_where_no_kernel_could_read_the_result():
    model = tiny_model(device="cpu")
    with pytest.raises(ModelRefused, match="int4 needs Triton's kernels, but --no-fused"):
        build.load_model(MemoryCheckpoint(model), EngineOptions(quantize="int4", fused=False), model.device)
    with pytest.raises(ModelRefused, match="fp8 needs a GPU"):
        build_runner(MemoryCheckpoint(model), EngineOptions(device="cpu", quantize="fp8"))


def test_the_generic_runner_goes_on_after_running_out_of_memory():
    def exhaust(*_):
        raise torch.OutOfMemoryError

    model = tiny_model(device="cpu")
    reference = Reference(model)
    runner = GenericRunner(PagedDecoder(model), EngineOptions(kv_cache_tokens=64))
    with model.model.layers[1].register_forward_hook(exhaust), pytest.raises(MemoryError):
        reference.error(runner)
    assert reference.error(runner) < reference.tolerance


def test_triton_needs_pythons_headers(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr("sysconfig.get_path", lambda _: tmp_path)
    assert "python3-dev" in triton_obstacle(torch.device("cuda"))
    (tmp_path / "Python.h").touch()
    assert triton_obstacle(torch.device("cuda")) is None
