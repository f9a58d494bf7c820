"""The memory check counts what the weights will take, and refuses before any is read."""

import pytest
from gguf import GGMLQuantizationType
from transformers import LlamaConfig

from formwork.engine.cpu.packed.packer import Packer
from formwork.engine.errors import ModelRefused
from formwork.engine.loading import build_runner
from formwork.engine.models.footprint import Footprint
from formwork.engine.options import EngineOptions
from formwork.engine.weights.checkpoint import open_checkpoint
from tests.engine.weights.gguf_files import random_llama, write_gguf
from tests.engine.weights.models import language_model
from tests.engine.weights.test_methods import CASES, save_quantized

WIDTH = 1024
"""The test model's width. In a narrower one, each packed matrix's padding would show."""
LLAMA_8B = LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)


def start(path, **options):
    options = EngineOptions(model=str(path), device="cpu", kv_cache_tokens=256, weight_cache_gb=0, **options)
    return build_runner(open_checkpoint(options), options)


@pytest.fixture
def held_over_counted(monkeypatch):
    """Starts a model, and gives the bytes that were packed over those that the check counted."""
    counts, packers = [], []
    count, create = Footprint.weight_bytes, Packer.__init__
    monkeypatch.setattr(Footprint, "weight_bytes", lambda *given: counts.append(count(*given)) or counts[-1])
    monkeypatch.setattr(Packer, "__init__", lambda *given: packers.append(given[0]) or create(*given))

    def measure(path, **options):
        start(path, **options)
        return packers[0].nbytes / counts[0]

    return measure


@pytest.mark.parametrize(
    ("free", "options", "reason"),
    [
        (
            14,
            {},
            r"at least 15\.0 GB, .* 14\.0 GB free \(with --quantize int8 they need 8\.0",
        ),
        (6, {}, r"with --quantize int4 they need 4\.9 GB"),
        (6, {"quantize": "int8"}, r"at least 8\.0 GB"),
        (4, {}, r"4\.0 GB free\.$"),
        (14, {"fused": False}, r"14\.0 GB free\.$"),
        (29, {"dtype": "float32"}, r"at least 30\.0 GB"),
        (16, {}, "has no model.safetensors"),
    ],
)
def test_a_model_that_cannot_fit_is_refused_by_its_config(free, options, reason, tmp_path, monkeypatch):
    LLAMA_8B.save_pretrained(tmp_path)
    monkeypatch.setattr("formwork.engine.loading.free_host_bytes", lambda: free * 10**9)
    with pytest.raises(ModelRefused, match=reason):
        start(tmp_path, **options)


@pytest.mark.parametrize(
    "options", [{}, {"dtype": "float32"}, {"quantize": "int8"}, {"quantize": "int4"}], ids=str
)
def test_plain_weights_take_what_was_counted(options, held_over_counted, tmp_path):
    language_model("llama", hidden_size=WIDTH, intermediate_size=WIDTH, num_hidden_layers=1).save_pretrained(
        tmp_path
    )
    assert held_over_counted(tmp_path, **options) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0", "F16"])
def test_a_gguf_files_weights_take_what_was_counted(kind, held_over_counted, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", *random_llama(WIDTH), GGMLQuantizationType[kind])
    assert held_over_counted(path) == pytest.approx(1, abs=0.05)


def test_quantized_weights_count_in_full_where_they_are_dequantized(tmp_path, monkeypatch):
    model = language_model("llama", hidden_size=128)
    save_quantized(model, tmp_path, *CASES["mxfp4"][:2])
    monkeypatch.setattr("formwork.engine.loading.free_host_bytes", model.num_parameters)
    start(tmp_path)
    with pytest.raises(ModelRefused, match="weights need at least"):
        start(tmp_path, fused=False)
