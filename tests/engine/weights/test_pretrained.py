import os

import pytest
import torch
from torch.testing import assert_close

from formwork.engine.errors import ModelRefused
from formwork.engine.weights.modules import streamed_model, vision_model, whole_model
from tests.engine.models.tiny import tiny_model
from tests.engine.weights.memory import MemoryCheckpoint
from tests.engine.weights.models import (
    EXPERTS,
    QWEN_EXPERTS,
    SIZES,
    TOKENS,
    language_model,
    logits,
    multimodal_model,
    opened,
)

CPU = torch.device("cpu")
SIGLIP = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}}
MODELS = {
    "tied": lambda: language_model("llama", tie_word_embeddings=True),
    "experts stored apart": lambda: language_model("qwen3_moe", **QWEN_EXPERTS),
    "experts renamed": lambda: language_model("granitemoe", **EXPERTS),
    "experts transposed": lambda: language_model("gpt_oss", **EXPERTS),
    "no projections": lambda: language_model("gpt2"),
    "gemma3": lambda: multimodal_model("gemma3", {}, SIGLIP),
    "mistral3": lambda: multimodal_model("mistral3", {"model_type": "mistral"}, SIGLIP),
    "qwen3_vl_moe": lambda: multimodal_model("qwen3_vl_moe", QWEN_EXPERTS | MROPE, QWEN_VISION),
}


@pytest.mark.parametrize("name", MODELS)
def test_both_built_models_give_the_saved_models_logits(name, tmp_path):
    model = MODELS[name]()
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    for checkpoint in opened(tmp_path), MemoryCheckpoint(model):
        assert_close(logits(whole_model(checkpoint, CPU, torch.float32)), logits(model), atol=1e-4, rtol=0)
        assert_close(logits(streamed_model(checkpoint)), logits(model), atol=1e-4, rtol=0)


def test_the_streamed_model_reads_no_matrix_whole_and_only_the_chosen_experts(monkeypatch):
    checkpoint = MemoryCheckpoint(language_model("qwen3_moe", **QWEN_EXPERTS))
    model, read, matrix = streamed_model(checkpoint), [], checkpoint.matrix
    monkeypatch.setattr(checkpoint, "matrix", lambda *key: read.append(key) or matrix(*key))
    model(TOKENS[:, :1])
    assert sum(name.endswith("experts.down_proj") for name, _ in read) == 2 * 2
    assert ("lm_head.weight", None) in read


def test_the_vision_tower_loads_without_the_language_model(tmp_path):
    model = multimodal_model("gemma3", {}, SIGLIP | {"image_size": 32}, mm_tokens_per_image=4)
    model.save_pretrained(tmp_path)
    loaded, pixels = vision_model(opened(tmp_path), CPU, torch.float32), torch.rand(1, 3, 32, 32)
    assert_close(*(each.get_image_features(pixels).pooler_output for each in (loaded, model)))
    assert all(weight.is_meta for weight in loaded.get_decoder().parameters())


def test_tied_weights_are_held_once_unless_the_files_differ(tmp_path):
    model = language_model("llama")
    model.config.tie_word_embeddings = True
    for tied in False, True:
        model.save_pretrained(tmp_path)
        loaded = whole_model(opened(tmp_path), CPU, torch.float32)
        assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied
        model.lm_head.weight.copy_(model.model.embed_tokens.weight)


def test_torchs_own_format(tmp_path):
    model = language_model("llama")
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert torch.equal(opened(tmp_path).tensor("lm_head.weight"), model.lm_head.weight)


def test_a_short_file_is_refused_with_the_tensor_that_it_ends_in(tmp_path):
    language_model("llama").save_pretrained(tmp_path)
    os.truncate(file := tmp_path / "model.safetensors", file.stat().st_size - 1)
    with pytest.raises(ModelRefused, match=r"cut short at the tensor model\.norm\.weight"):
        streamed_model(opened(tmp_path))


def test_a_tensor_of_another_shape_is_named(tmp_path):
    language_model("llama").save_pretrained(tmp_path)
    language_model("llama", intermediate_size=32).config.save_pretrained(tmp_path)
    with pytest.raises(ModelRefused, match=r"gate_proj.weight has the shape \[96, 64\].* \[32, 64\]"):
        whole_model(opened(tmp_path), CPU, torch.float32)


def test_a_step_limit_beyond_float32_is_no_limit(tmp_path):
    model = tiny_model("nemotron_h", vocab_size=SIZES["vocab_size"])
    model.config.time_step_limit = 0.0, 1e308
    model.save_pretrained(tmp_path)
    assert_close(logits(streamed_model(opened(tmp_path))), logits(model), atol=1e-3, rtol=0)
