import pytest
import torch
from transformers.activations import ACT2FN

from formwork.engine.errors import ModelRefused
from tests.engine.models.tiny import random_tokens, reference_logits, run_alone, runner_for, tiny_model


def assert_serves_on_generic_layers(model, reason):
    tokens = random_tokens(20)
    expected = reference_logits(model, tokens)
    messages = []
    runner = runner_for(model, messages.append, dtype="float32")
    assert runner.info.description.startswith("generic")
    assert reason in messages[-1]
    torch.testing.assert_close(run_alone(runner, tokens), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("compiler", "reason"), [("no-such-cc", "no C compiler"), ("false", "can't compile")]
)
def test_without_a_working_compiler(monkeypatch, compiler, reason):
    monkeypatch.setenv("CC", compiler)
    assert_serves_on_generic_layers(tiny_model("llama"), reason)
    with pytest.raises(ModelRefused, match=f"int8.*{reason}"):
        runner_for(tiny_model("llama"), quantize="int8")


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("seed_oss", {}, "architecture seed_oss"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("llama", {"head_dim": 12, "num_attention_heads": 8}, "head size"),
        ("llama", {"intermediate_size": 100}, "widths"),
        ("qwen3_5", {"linear_key_head_dim": 10}, "recurrent states"),
        ("nemotron_h", {"moe_latent_size": 32}, "latent"),
    ],
)
def test_models_that_the_kernels_do_not_fit(name, settings, reason):
    assert_serves_on_generic_layers(tiny_model(name, **settings), reason)
    with pytest.raises(ModelRefused, match=f"int8.*{reason}"):
        runner_for(tiny_model(name, **settings), quantize="int8")


def test_a_model_that_differs_from_the_kernels_in_a_way_its_config_does_not_show(monkeypatch):
    monkeypatch.setitem(ACT2FN, "silu", torch.nn.Tanh)
    assert_serves_on_generic_layers(tiny_model("llama"), "off transformers' forward pass")


def test_int8_is_refused_without_the_fused_layers():
    with pytest.raises(ModelRefused, match="int8"):
        runner_for(tiny_model("llama"), quantize="int8", fused=False)
