import json

import pytest
import torch
from transformers import T5Config

from formwork.engine.errors import ModelRefused
from formwork.engine.loading import load_engine
from formwork.engine.models.device import choose_device, choose_dtype
from formwork.engine.models.support import check_supported
from formwork.engine.options import EngineOptions
from formwork.engine.weights.checkpoint import open_checkpoint
from formwork.engine.weights.modules import whole_model
from tests.engine.models.tiny import tiny_model


def load(model, **options):
    options = EngineOptions(model=str(model), **{"device": "cpu"} | options)
    checkpoint = open_checkpoint(options)
    check_supported(checkpoint)
    device = choose_device(options.device)
    return whole_model(checkpoint, device, choose_dtype(checkpoint, options, device))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def folder(tmp_path):
    tiny_model("mistral").save_pretrained(tmp_path)
    return tmp_path


def test_loads_a_folder_without_rounding_its_weights(folder):
    assert torch.equal(load(folder, dtype="bfloat16").lm_head.weight, tiny_model("mistral").lm_head.weight)


def test_paths_that_hold_no_model(tmp_path):
    (tmp_path / "model.pt").touch()
    for path, reason in [("missing", "no folder"), ("model.pt", "is a file"), ("", "no config.json")]:
        with pytest.raises(ModelRefused, match=reason):
            load(tmp_path / path)


@pytest.mark.parametrize("device", ["tpu", "cuda:x", "cuda:99"])
def test_devices_that_are_not_there(folder, device):
    with pytest.raises(ModelRefused, match=device):
        load(folder, device=device)


def test_broken_weights(folder):
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ModelRefused, match="Can't load"):
        load(folder)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"num_hidden_layers": 3}, "lacks 9 of"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized with hqq"),
        ({"model_type": "unheard_of"}, "unheard_of"),
    ],
)
def test_unsuitable_checkpoints(folder, changes, reason):
    edit_config(folder, **changes)
    with pytest.raises(ModelRefused, match=reason):
        load(folder)


def test_an_encoder_decoder_is_refused_before_its_weights_are_read(tmp_path):
    T5Config().save_pretrained(tmp_path)
    with pytest.raises(ModelRefused, match="encoder-decoder"):
        load(tmp_path)


def test_a_models_own_code_does_not_run_unasked(folder):
    (folder / "custom.py").write_text("raise SystemExit('it ran')")
    edit_config(folder, model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    with pytest.raises(ModelRefused, match="--trust-remote-code"):
        load(folder)


@pytest.mark.parametrize(("device", "warns"), [("auto", True), ("cpu", False)])
def test_the_cuda_image_warns_when_it_falls_back_on_the_cpu(monkeypatch, caplog, tmp_path, device, warns):
    monkeypatch.setenv("NVIDIA_DRIVER_CAPABILITIES", "compute,utility")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ModelRefused, match="no config"):
        load_engine(EngineOptions(model=str(tmp_path), device=device))
    assert ("Serving from the CPU" in caplog.text and "CUDA 13.0" in caplog.text) == warns
