"""Choosing a runner, its context and its caches, and refusing what can't be served."""

import pytest
import torch
from transformers import AutoConfig

from formwork.engine import loading
from formwork.engine.errors import ModelRefused
from formwork.engine.families import MIXER_KINDS
from formwork.engine.models import memory
from formwork.engine.models.architecture import max_context, set_max_context
from formwork.engine.options import EngineOptions
from tests.engine.models.tiny import random_tokens, reference_logits, run_alone, runner_for, tiny_model

LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "factor": 2.0,
    "original_max_position_embeddings": 32,
    "short_factor": [1.5] * 16,
    "long_factor": [4.0] * 16,
}
both_paths = pytest.mark.parametrize("fused", [True, False], ids=["fused", "generic"])


def assert_follows(runner, model, length):
    tokens = random_tokens(length)
    torch.testing.assert_close(run_alone(runner, tokens), reference_logits(model, tokens), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("t5", {}, "encoder-decoder"),
        ("vit", {}, "no text-generating decoder"),
        ("bert", {}, "an encoder"),
        ("qwen3", {"architectures": ["Qwen3ForSequenceClassification"]}, "does not generate text"),
        ("llama4_text", {"num_hidden_layers": 4}, "chunked_attention"),
        ("jamba", {"num_hidden_layers": 8}, "not supported"),
        ("mamba", {"num_hidden_layers": 1}, "not supported"),
        ("bloom", {}, "attention interface"),
        ("mllama", {}, "decoder apart from its output head"),
        ("llama", {"hidden_size": 2**18, "intermediate_size": 2**22}, r"billion weights need at least .* GB"),
    ],
)
def test_one_sentence_refuses_a_model_before_its_weights_are_read(tmp_path, model_type, settings, reason):
    AutoConfig.for_model(model_type, **settings).save_pretrained(tmp_path)
    with pytest.raises(ModelRefused, match=rf"^Can't serve .*\({model_type}\): [^\n]*{reason}[^\n]*\.$"):
        loading.load_engine(EngineOptions(model=str(tmp_path), device="cpu"))


def test_the_parity_check_catches_state_that_the_config_does_not_give_away(monkeypatch):
    monkeypatch.setattr("formwork.engine.models.support._check_layers", lambda _: None)
    monkeypatch.delitem(MIXER_KINDS, "Lfm2ShortConv")
    with pytest.raises(ModelRefused, match=r"lfm2.*off transformers' forward pass"):
        runner_for(tiny_model("lfm2"), fused=False)


@both_paths
@pytest.mark.parametrize(
    ("rope", "context"), [({"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}, 64), (LONG_ROPE, 32)]
)
def test_by_default_the_context_ends_where_rope_would_start_to_change(rope, context, fused):
    model, messages = tiny_model("llama", max_position_embeddings=64, rope_parameters=rope), []
    runner = runner_for(model, messages.append, dtype="float32", fused=fused)
    assert runner.info.max_context == context
    assert any("--max-context lifts it to 64" in message for message in messages) == (context == 32)
    assert_follows(runner, model, context)


@both_paths
def test_beyond_its_original_context_longrope_uses_the_long_factors_from_the_first_token(fused):
    model, reference = (
        tiny_model("llama", max_position_embeddings=64, rope_parameters=LONG_ROPE) for _ in "ab"
    )
    runner = runner_for(model, dtype="float32", fused=fused, max_context=60)
    assert runner.info.max_context == 60
    assert_follows(runner, reference, 60)
    tokens = random_tokens(60)
    torch.testing.assert_close(
        run_alone(runner, tokens[:9]), run_alone(runner, tokens)[:9], atol=2e-4, rtol=0
    )


@both_paths
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5"])
def test_yarn_lifts_qwens_context(name, fused):
    model = tiny_model(name, max_position_embeddings=32)
    yarn = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 32}
    reference = tiny_model(
        name, max_position_embeddings=96, rope_parameters=model.config.rope_parameters | yarn
    )
    runner = runner_for(model, dtype="float32", fused=fused, max_context=96)
    assert runner.info.max_context == 96
    assert_follows(runner, reference, 96)


def test_qwen3s_yarn_starts_from_the_context_that_it_was_trained_on():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    stated = AutoConfig.for_model("qwen3", max_position_embeddings=40960, rope_parameters=dict(yarn))
    assert max_context(stated) == 131072
    config = AutoConfig.for_model("qwen3", max_position_embeddings=40960)
    set_max_context(config, 131072)
    assert yarn.items() <= config.rope_parameters.items()


@pytest.mark.parametrize(("name", "limit"), [("llama", "256"), ("qwen3", "1,024"), ("gpt2", "256")])
def test_a_context_that_the_model_cannot_reach_is_refused(name, limit):
    with pytest.raises(ModelRefused, match=f"--max-context is 1,025, and its context ends at {limit} tokens"):
        runner_for(tiny_model(name), max_context=1025)


@both_paths
def test_a_shorter_context_changes_no_logits(fused):
    runner = runner_for(tiny_model("qwen2"), dtype="float32", fused=fused, max_context=20)
    assert runner.info.max_context == 20
    assert_follows(runner, tiny_model("qwen2"), 20)


@both_paths
def test_a_window_that_the_architecture_ignores_is_ignored(fused):
    model = tiny_model("llama", sliding_window=16)
    assert model.config.sliding_window == 16
    assert_follows(runner_for(model, dtype="float32", fused=fused), model, 40)


@both_paths
@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
@pytest.mark.parametrize(
    "limits", [{"kv_cache_tokens": 1}, {"step_tokens": 1}, {"max_running": 1, "step_tokens": 3}]
)
def test_starts_within_the_smallest_limits(name, limits, fused):
    runner = runner_for(tiny_model(name), fused=fused, **limits)
    assert name != "llama" or runner.info.description.startswith("fused" if fused else "generic")


@both_paths
def test_a_cache_beyond_the_memory_is_refused(fused):
    with pytest.raises(ModelRefused, match="kv-cache-tokens"):
        runner_for(tiny_model("llama"), fused=fused, kv_cache_tokens=10**12)


def test_a_container_limit_bounds_the_default_cache(monkeypatch, tmp_path):
    limit = tmp_path / "memory.max"
    monkeypatch.setattr(memory, "CGROUP_LIMITS", [limit])
    limit.write_text("max\n")
    assert memory.free_host_bytes() > 0
    limit.write_text("1000\n")
    assert memory.free_host_bytes() <= 0
