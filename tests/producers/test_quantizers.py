"""Files that the real quantizers wrote give the logits of the quantizers' own models, or are refused."""

import json
import re
import shutil
from functools import cache

import pytest
from torch.testing import assert_close

from formwork.engine.cpu.packed.packer import Packer
from formwork.engine.errors import ModelRefused
from formwork.engine.loading import build_runner
from formwork.engine.models.footprint import Footprint
from formwork.engine.options import EngineOptions
from formwork.engine.weights.modules import streamed_model
from formwork.engine.weights.quantized import QuantizedMatrix
from formwork.engine.weights.skeleton import build_skeleton
from tests.engine.models.tiny import run_alone
from tests.engine.weights.models import TOKENS, logits, opened
from tests.producers.models import WITH_EXPERTS, save_source
from tests.producers.running import producers_logits, run_producer

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

NVFP4 = {"preset": "NVFP4_DEFAULT_CFG", "exact_in": "nvfp4"}
NO_ATTENTION = [{"quantizer_name": "*self_attn*", "enable": False}]
NATIVE = {"layout": "auto_round"}
READ = {
    "llm_compressor": {
        "w4a16 by gptq": ("wide", {"preset": "W4A16", "gptq": True, "actorder": "weight"}),
        "w4a16 with zero points": ("wide", {"preset": "W4A16_ASYM"}),
        "w3a16": ("wide", {"preset": "W3A16"}),
        "w8a16": ("wide", {"preset": "W8A16"}),
        "w8a8": ("wide", {"preset": "W8A8"}),
        "fp8 by tensor": ("wide", {"preset": "FP8", "calibrated": True}),
        "fp8 by channel": ("wide", {"preset": "FP8_DYNAMIC"}),
        "fp8 by block": ("wide", {"preset": "FP8_BLOCK"}),
        "mxfp8": ("wide", {"preset": "MXFP8A16"}),
        "mxfp4": ("wide", {"preset": "MXFP4A16"}),
        "nvfp4": ("wide", {"preset": "NVFP4", "calibrated": True}),
        **{name: (name, {"preset": "W4A16", "group_size": 32}) for name in WITH_EXPERTS},
        "gpt_oss in fp8": ("gpt_oss", {"preset": "FP8_DYNAMIC"}),
        "stacked experts": ("qwen3_vl_moe", {"preset": "NVFP4A16", "stacked": True}),
    },
    "auto_round": {
        "symmetric": ("wide", NATIVE),
        "packed as awq": ("wide", NATIVE | {"sym": False, "at_once": True}),
        "packed as gptq v2": ("wide", {"layout": "auto_round:gptqmodel", "sym": False}),
        "fp8": ("wide", NATIVE | {"scheme": "FPW8A16"}),
        "2 bits": ("wide", NATIVE | {"bits": 2, "group_size": 32}),
        "3 bits": ("wide", NATIVE | {"bits": 3, "sym": False}),
        "5 bits": ("wide", NATIVE | {"bits": 5, "sym": False}),
        "mixed bits": ("wide", NATIVE | {"layer_config": {"down_proj": {"bits": 8}, "o_proj": {"bits": 16}}}),
        "mxfp4": ("wide", NATIVE | {"scheme": "MXFP4", "act_bits": 16}),
        "gptq": ("wide", {"layout": "auto_gptq"}),
        "awq": ("wide", {"layout": "auto_awq", "sym": False}),
        **{name: (name, NATIVE | {"group_size": 32}) for name in WITH_EXPERTS},
    },
    "modelopt": {
        "fp8 by tensor": ("wide", {"preset": "FP8_DEFAULT_CFG"}),
        "fp8 by channel": ("wide", {"preset": "FP8_PER_CHANNEL_PER_TOKEN_CFG"}),
        "fp8 by block": ("wide", {"preset": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"}),
        "mxfp8": ("wide", {"preset": "MXFP8_DEFAULT_CFG", "exact_in": "mxfp8"}),
        "nvfp4": ("wide", NVFP4),
        "nvfp4 weights alone": ("wide", NVFP4 | {"preset": "W4A16_NVFP4_CFG", "overrides": NO_ATTENTION}),
        **{name: (name, NVFP4) for name in WITH_EXPERTS},
        "gpt_oss in fp8": ("gpt_oss", {"preset": "FP8_DEFAULT_CFG"}),
    },
}
REFUSED = {
    "llm_compressor": {"mxfp6": ("wide", {"preset": "MXFP6A16"})},
    "auto_round": {"mxint4": ("wide", NATIVE | {"scheme": "MXINT4"})},
    "modelopt": {"int8": ("wide", {"preset": "INT8_DEFAULT_CFG"})},
}
REASONS = {"mxfp6": "mxfp6-pack-quantized", "mxint4": "AutoRound's mx_int", "int8": "ModelOpt's W8A8"}


def each(cases):
    pairs = [(producer, case) for producer in cases for case in cases[producer]]
    return pytest.mark.parametrize(("producer", "case"), pairs)


@pytest.fixture(scope="module")
def produced(tmp_path_factory):
    """Gives the folder of a producer's case. A producer runs when its first case is asked for."""
    folder = tmp_path_factory.mktemp("quantized")

    @cache
    def outputs(producer):
        jobs = {
            case: {
                "source": save_source(model, folder),
                "output": folder / f"{producer}-{case}",
                "tokens": TOKENS.tolist(),
                "settings": settings,
            }
            for case, (model, settings) in (READ[producer] | REFUSED[producer]).items()
        }
        run_producer(producer, list(jobs.values()))
        return {case: job["output"] for case, job in jobs.items()}

    return lambda producer, case: outputs(producer)[case]


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@each(READ)
def test_the_weights_have_the_producers_values_and_stay_quantized(producer, case, produced):
    expected, checkpoint = producers_logits(folder := produced(producer, case)), opened(folder)
    assert error(logits(streamed_model(checkpoint)), expected) < 1e-4
    for name, shape in checkpoint.shapes.items():
        if re.search(r"(mlp\.up_proj\.weight|experts\.\w+_proj)$", name):
            assert isinstance(checkpoint.matrix(name, 1 if len(shape) == 3 else None), QuantizedMatrix), name
            assert 2 < checkpoint.inspect()[name] < 10


@each(
    {producer: [case for case, (model, _) in READ[producer].items() if model == "wide"] for producer in READ}
)
def test_the_fused_layers_serve_them_in_about_the_memory_that_was_counted(
    producer, case, produced, monkeypatch
):
    expected, checkpoint = producers_logits(folder := produced(producer, case)), opened(folder)
    packed, messages = [], []
    monkeypatch.setattr(Packer, "finish", lambda packer: packed.append(packer.nbytes))
    options = EngineOptions(device="cpu", kv_cache_tokens=256, weight_cache_gb=0)
    runner = build_runner(checkpoint, options, messages.append)
    assert not any("generic" in message for message in messages)
    # Activations are rounded to 8 bits.
    assert error(run_alone(runner, TOKENS[0].tolist()), expected) < 0.06
    counted = Footprint(16, False, checkpoint.inspect()).weight_bytes(build_skeleton(checkpoint.config))
    # Each of the 15 matrices is padded by a few kilobytes, which only a tiny model notices.
    assert 0.95 * counted < packed[0] < 1.15 * counted + 15 * 8192


@each(REFUSED)
def test_another_scheme_is_refused_by_its_config(producer, case, produced, tmp_path):
    producers_logits(folder := produced(producer, case))
    shutil.copy(folder / "config.json", tmp_path)
    with pytest.raises(ModelRefused, match=REASONS[case]):
        opened(tmp_path)


def test_modelopts_quantization_may_be_stated_only_beside_the_config(produced, tmp_path):
    folder = shutil.copytree(produced("modelopt", "nvfp4"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    assert_close(logits(streamed_model(opened(folder))), producers_logits(folder), atol=1e-3, rtol=0)
