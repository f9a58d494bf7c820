import os
import shutil

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from torch.testing import assert_close

from formwork.engine.errors import ModelRefused
from formwork.engine.loading import load_engine
from formwork.engine.options import EngineOptions
from formwork.engine.weights.modules import streamed_model, whole_model
from formwork.engine.weights.quantized import GgmlMatrix, QuantizedMatrix
from tests.engine.weights.families import FAMILIES
from tests.engine.weights.gguf_files import VOCABULARY, converted, converted_file, write_gguf
from tests.engine.weights.hub import standing_in
from tests.engine.weights.models import logits, opened

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

DOWN = "blk.1.ffn_down.weight"


@pytest.fixture(scope="module")
def mistral():
    return converted("mistral")


def assert_same_logits(path, model):
    assert_close(logits(streamed_model(opened(path))), logits(model), atol=2e-4, rtol=0)


@pytest.mark.parametrize("case", [*FAMILIES, "llama joined", "qwen3_5_moe joined"])
def test_each_family_comes_back_as_it_was(case):
    model, path = converted_file(case)
    assert_same_logits(path, model)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe", "gpt_oss"])
def test_reordered_matrices_stay_quantized(family, tmp_path):
    if family == "gpt_oss":  # The converter would round its experts to MXFP4.
        model, *file = converted(family)
        path = write_gguf(tmp_path / "model.gguf", *file, Type.Q8_0)
    else:
        model, path = converted_file(f"{family} in Q8_0")
    checkpoint = opened(path)
    for name, weight in model.state_dict().items():
        assert_close(checkpoint.tensor(name), weight, atol=3e-3, rtol=0)
        if weight.ndim > 1 and "proj" in name and "bias" not in name:
            assert isinstance(checkpoint.matrix(name, 1 if weight.ndim == 3 else None), QuantizedMatrix)
            assert checkpoint.inspect()[name] == 8.5


@pytest.mark.parametrize("kind", [Type.F16, Type.BF16, Type.Q4_0, Type.Q5_1, Type.MXFP4])
def test_a_whole_model_has_the_files_exact_values(kind, mistral, tmp_path):
    checkpoint = opened(write_gguf(tmp_path / "model.gguf", *mistral[1:], kind))
    model = whole_model(checkpoint, torch.device("cpu"), torch.float32)
    expected = gguf.dequantize(gguf.quantize(mistral[3][DOWN].numpy(), kind), kind)
    assert np.array_equal(model.model.layers[1].mlp.down_proj.weight, expected)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_k_quants_come_as_their_blocks(tmp_path):
    _, architecture, metadata, tensors = converted("qwen3")
    blocks = np.random.default_rng(0).integers(0, 64, (64, 144), np.uint8)
    file = metadata | {"qwen3.feed_forward_length": 256}, tensors | {DOWN: (blocks, Type.Q4_K)}
    matrix = opened(write_gguf(tmp_path / "model.gguf", architecture, *file)).matrix(
        "model.layers.1.mlp.down_proj.weight"
    )
    assert (type(matrix), matrix.shape) == (GgmlMatrix, (64, 256))
    assert np.array_equal(matrix.dequantize(slice(3, 40)), gguf.dequantize(blocks, Type.Q4_K)[3:40])


def test_tensors_that_earlier_converters_kept_apart(tmp_path):
    model, architecture, metadata, tensors = converted("qwen3_5")
    for whole, first, second, rows in (
        ("attn_qkv_gate", "attn_qkv", "attn_gate", 160),
        ("ssm_beta_alpha", "ssm_beta", "ssm_alpha", 6),
    ):
        parts = tensors.pop(f"blk.0.{whole}.weight").split(rows)
        tensors[f"blk.0.{first}.weight"], tensors[f"blk.0.{second}.weight"] = parts
    assert_same_logits(write_gguf(tmp_path / "model.gguf", architecture, metadata, tensors), model)


@pytest.mark.parametrize("case", ["llama 3.1", "llama 3.2"])
def test_the_released_llama_3_rope_settings_are_recovered(case):
    model, path = converted_file(case)
    config, rope = opened(path).config, dict(model.config.rope_parameters)
    assert config.rope_parameters.pop("rope_type") == rope.pop("rope_type")
    assert config.rope_parameters == pytest.approx(rope, rel=1e-4)


def test_layers_for_multi_token_prediction_are_left_out(tmp_path):
    model, architecture, metadata, tensors = converted("qwen3_5")
    metadata |= {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1}
    tensors["blk.2.nextn.enorm.weight"] = torch.ones(64)
    assert_same_logits(write_gguf(tmp_path / "model.gguf", architecture, metadata, tensors), model)


def test_a_split_file_opens_by_any_part_and_names_a_missing_one(mistral, tmp_path):
    shutil.copytree(converted_file("split")[1].parent, tmp_path, dirs_exist_ok=True)
    first, second, last = sorted(tmp_path.glob("*.gguf"))
    assert_same_logits(second, mistral[0])
    last.unlink()
    with pytest.raises(ModelRefused, match=f"part {last.name} is missing"):
        opened(first)
    with pytest.raises(ModelRefused, match="one of 3 parts"):
        opened(first.rename(tmp_path / "model.gguf"))


def test_a_file_with_no_suffix_and_its_sampling_defaults(mistral, tmp_path):
    _, architecture, metadata, tensors = mistral
    metadata = metadata | {"general.sampling.temp": 0.7, "general.sampling.top_k": 20}
    defaults = opened(write_gguf(tmp_path / "sha256-0", architecture, metadata, tensors)).generation_config
    assert (defaults.temperature, defaults.top_k, defaults.top_p) == (0.7, 20, None)


def test_a_file_that_is_cut_anywhere_gets_one_sentence(mistral, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", *mistral[1:])
    first, *_, last = mistral[3]
    cuts = {path.stat().st_size - 1: f"cut short at the tensor {last}", 9000: f"tensor {first}"}
    for size, reason in (cuts | dict.fromkeys(range(1400, 3, -13), "its header") | {0: "not a GGUF"}).items():
        os.truncate(path, size)
        with pytest.raises(ModelRefused, match=f"^Can't load .*{reason}.*\\.$"):
            opened(path)


@pytest.mark.parametrize(
    ("metadata", "tensors", "reason"),
    [
        ({"general.architecture": "rwkv7"}, {}, "architecture is rwkv7"),
        ({"general.type": "adapter"}, {}, "general.type is adapter"),
        ({"llama.attention.causal": False}, {}, "not causal"),
        ({"llama.context_length": None}, {}, "lacks context_length"),
        ({"llama.rope.scaling.type": "novel"}, {}, "RoPE scaling, novel"),
        ({}, {"rope_freqs.weight": torch.tensor([1.0, 3, 2, 4] * 4)}, "rope_freqs.weight is not Llama 3's"),
        ({}, {DOWN: None}, f"lacks the tensor {DOWN}"),
        ({}, {DOWN: torch.ones(64, 32)}, r"down_proj.weight has the shape \[64, 32\]"),
        ({}, {DOWN: (np.zeros((64, 292), np.uint8), Type.Q8_K)}, f"{DOWN} has the type Q8_K"),
        ({}, {DOWN: (np.zeros((64, 96), np.float32), 99)}, f"{DOWN} has ggml's type 99"),
        ({}, {"blk.1.ffn_down.scale": torch.ones(1)}, "blk.1.ffn_down.scale has no place"),
    ],
)
def test_what_is_not_supported_is_named(metadata, tensors, reason, mistral, tmp_path):
    changed = mistral[2] | metadata, mistral[3] | tensors
    file = ({key: value for key, value in each.items() if value is not None} for each in changed)
    with pytest.raises(ModelRefused, match=reason):
        logits(streamed_model(opened(write_gguf(tmp_path / "model.gguf", "llama", *file))))


class TestOnTheHub:
    NAME = "org/model:F32"

    @pytest.fixture
    def hub(self, tmp_path, monkeypatch):
        monkeypatch.setattr("formwork.engine.weights.gguf.header.FIRST_PREVIEW_BYTES", 500)
        (tmp_path / "main").mkdir()
        with standing_in(tmp_path / "hub") as hub:
            hub.publish("org/model", tmp_path / "main")
            yield hub

    @pytest.mark.parametrize("takes_ranges", [True, False])
    def test_the_config_and_tokenizer_come_before_the_download(self, takes_ranges, hub, tmp_path):
        model, architecture, metadata, tensors = converted("llama")
        path = write_gguf(tmp_path / "main/m-F32.gguf", architecture, metadata | VOCABULARY, tensors)
        hub.takes_ranges = takes_ranges
        checkpoint = opened(self.NAME)
        assert checkpoint.config.rope_parameters == opened(path).config.rope_parameters
        assert (checkpoint.tokenizer.encode("hi"), checkpoint.inspect()) == ([259], {})
        assert not list((tmp_path / "hub").rglob("*.gguf"))
        assert_close(logits(streamed_model(checkpoint)), logits(model), atol=2e-4, rtol=0)

    @pytest.mark.parametrize(
        ("metadata", "tensors", "size", "reason"),
        [
            ({"general.architecture": "rwkv7"}, {}, None, "architecture is rwkv7"),
            ({"tokenizer.ggml.pre": "novel"}, {}, None, "novel, is not supported"),
            ({}, {"blk.1.ffn_down.scale": torch.ones(1)}, None, "has no place"),
            ({}, {}, 1000, "cut short or damaged within its header"),
        ],
    )
    def test_a_refusal_comes_before_the_download(
        self, metadata, tensors, size, reason, mistral, hub, tmp_path
    ):
        file = mistral[2] | VOCABULARY | metadata, mistral[3] | tensors
        path = write_gguf(tmp_path / "main/m-F32.gguf", "llama", *file)
        os.truncate(path, size or path.stat().st_size)
        with pytest.raises(ModelRefused, match=reason):
            load_engine(EngineOptions(model=self.NAME, device="cpu"))
        assert not hub.downloads
