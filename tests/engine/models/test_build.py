import pytest
import torch

from formwork.engine.errors import ModelRefused
from formwork.engine.models import memory
from formwork.engine.options import EngineOptions
from tests.engine.models.tiny import random_tokens, run_alone, runner_for, stock_logits, tiny_model

HYBRID = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("lfm2", HYBRID, "lfm2: it has conv layers"),
        ("llama4_text", {"intermediate_size_mlp": 32, "num_local_experts": 2}, "chunked_attention"),
        ("bloom", {}, "bloom"),
    ],
)
def test_refuses_by_name_what_would_come_out_wrong(name, settings, reason):
    with pytest.raises(ModelRefused, match=reason):
        runner_for(tiny_model(name, **settings))


def test_the_parity_check_catches_a_hybrid_that_its_config_does_not_give_away(monkeypatch):
    monkeypatch.setattr("formwork.engine.models.architecture.PAGED_LAYER_TYPES", {"conv", "full_attention"})
    with pytest.raises(ModelRefused, match=r"lfm2.*off its stock forward pass"):
        runner_for(tiny_model("lfm2", **HYBRID))


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("rope", "context"),
    [
        ({"rope_type": "dynamic"}, 64),
        (
            {
                "rope_type": "longrope",
                "original_max_position_embeddings": 32,
                "short_factor": [1.5] * 16,
                "long_factor": [4.0] * 16,
            },
            32,
        ),
    ],
)
def test_the_context_ends_where_rope_would_start_to_change(rope, context, fused):
    model = tiny_model(
        "llama", max_position_embeddings=64, rope_parameters={"rope_theta": 1e4, "factor": 2.0} | rope
    )
    tokens = random_tokens(context)
    expected = stock_logits(model, tokens)
    runner = runner_for(model, dtype="float32", fused=fused)
    assert runner.info.max_context == context
    torch.testing.assert_close(run_alone(runner, tokens), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("fused", [True, False])
def test_a_window_that_the_architecture_ignores_is_ignored(fused):
    model = tiny_model("llama", sliding_window=16)
    assert model.config.sliding_window == 16
    tokens = random_tokens(40)
    expected = stock_logits(model, tokens)
    logits = run_alone(runner_for(model, dtype="float32", fused=fused), tokens)
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("limits", [{"kv_cache_tokens": 1}, {"step_tokens": 1}, {"step_tokens": 3}])
def test_starts_within_the_smallest_limits(limits, fused):
    runner = runner_for(tiny_model("llama"), fused=fused, **limits)
    assert runner.info.description.startswith("fused" if fused else "generic")


@pytest.mark.parametrize("fused", [True, False])
def test_a_cache_beyond_the_memory_is_refused(fused):
    with pytest.raises(ModelRefused, match="kv-cache-tokens"):
        runner_for(tiny_model("llama"), fused=fused, kv_cache_tokens=10**12)


def test_the_default_cache_fits_the_memory_and_the_load():
    options = EngineOptions(max_running=4)
    assert memory.block_count(options, 8, token_bytes=100, spare_bytes=16_000, max_context=1000) == 20
    assert memory.block_count(options, 8, token_bytes=100, spare_bytes=10**9, max_context=1000) == 500
    with pytest.raises(ModelRefused, match="no memory"):
        memory.block_count(options, 8, token_bytes=100, spare_bytes=-1, max_context=1000)


def test_a_container_limit_bounds_the_default_cache(monkeypatch, tmp_path):
    limit = tmp_path / "memory.max"
    monkeypatch.setattr(memory, "CGROUP_LIMITS", [limit])
    limit.write_text("max\n")
    assert memory.free_host_bytes() > 0
    limit.write_text("1000\n")
    assert memory.free_host_bytes() <= 0
