import pytest
import torch

from formwork.engine.cpu import library
from formwork.engine.errors import ModelRefused
from tests.engine.models.tiny import random_tokens, run_alone, runner_for, stock_logits, tiny_model


def assert_serves_on_generic_layers(model, reason):
    tokens = random_tokens(20)
    expected = stock_logits(model, tokens)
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
        ("gemma2", {}, "Gemma2ForCausalLM"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("llama", {"head_dim": 12}, "head size"),
        ("llama", {"intermediate_size": 100}, "widths"),
        ("granite4", {"num_local_experts": 2}, "mixture of experts"),
        ("granite4", {"position_embedding_type": "nope"}, "rotary"),
    ],
)
def test_models_that_the_kernels_do_not_fit(name, settings, reason):
    assert_serves_on_generic_layers(tiny_model(name, **settings), reason)
    with pytest.raises(ModelRefused, match=f"int8.*{reason}"):
        runner_for(tiny_model(name, **settings), quantize="int8")


def test_a_model_that_differs_from_the_kernels_in_a_way_its_config_does_not_show():
    model = tiny_model("llama")
    model.model.layers[1].mlp.act_fn = torch.nn.Tanh()
    assert_serves_on_generic_layers(model, "off the model's stock forward pass")


def test_int8_is_refused_without_the_fused_layers():
    with pytest.raises(ModelRefused, match="int8"):
        runner_for(tiny_model("llama"), quantize="int8", fused=False)


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "answer.c"
    path.write_text("int answer(void) { return 1 + EXTRA; }")
    return path


def test_code_is_compiled_once_for_each_source_and_flags(monkeypatch, tmp_path, source):
    def built():
        return {path: path.stat().st_ino for path in (tmp_path / "formwork").iterdir()}

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert library.load(source, "-DEXTRA=0").answer() == 1
    first = built()
    assert library.load(source, "-DEXTRA=0").answer() == 1
    assert built() == first and len(first) == 1
    assert library.load(source, "-DEXTRA=1").answer() == 2
    source.write_text("int answer(void) { return 5 + EXTRA; }")
    assert library.load(source, "-DEXTRA=1").answer() == 6


def test_a_cache_that_cannot_be_written(monkeypatch, source):
    monkeypatch.setenv("XDG_CACHE_HOME", str(source))
    assert library.load(source, "-DEXTRA=0").answer() == 1
