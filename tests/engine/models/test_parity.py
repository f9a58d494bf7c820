"""The start-up check: it passes healthy experts under any rounding, and catches planted faults."""

from contextlib import contextmanager

import pytest
import torch

from formwork.engine.cpu import lower
from formwork.engine.errors import NotFusable
from formwork.engine.families import describe
from formwork.engine.families.spec.parts import Activation, Moe
from formwork.engine.models.decoder import PagedDecoder
from formwork.engine.models.parity import Reference
from formwork.engine.models.runner import GenericRunner
from formwork.engine.options import EngineOptions
from formwork.engine.weights.skeleton import holds_experts
from tests.engine.cpu.runners import fused_runner
from tests.engine.models.tiny import reference_logits, run_alone, tiny_model

OPTIONS = EngineOptions(device="cpu", kv_cache_tokens=64, max_running=2)
MANY_EXPERTS = {
    "qwen3_5_moe": {"num_experts": 32},
    "gemma4_moe": {"num_experts": 32},
    "gpt_oss": {"num_local_experts": 32, "intermediate_size": 64},
    "nemotron_h": {"n_routed_experts": 32},
}


def with_close_scores(model):
    """Makes each router's rows nearly equal, so that rounding decides between the experts."""
    generator = torch.Generator().manual_seed(0)
    for part in describe(model).parts:
        if isinstance(part, Moe):
            weight = part.router.scores.module.weight
            weight[1::2] = weight[::2] * (1 + 1e-4 * torch.randn(weight[::2].shape, generator=generator))
    return model


@pytest.mark.parametrize("name", MANY_EXPERTS)
def test_the_cpu_kernels_pass_though_rounding_picks_other_experts(name):
    model = tiny_model(name, **MANY_EXPERTS[name], num_experts_per_tok=1, top_k_experts=1)
    for key, weight in with_close_scores(model).state_dict().items():
        if key.endswith(("router.bias", "correction_bias")):
            weight[1::2] = weight[::2]
    runner, tokens = fused_runner(model), list(range(12))
    expected = reference_logits(model, tokens)
    assert (run_alone(runner, tokens) - expected).norm() > 0.02 * expected.norm()
    assert Reference(model).error(runner) < 0.005


@pytest.mark.parametrize("name", ["qwen3_5_moe", "glm4_moe"])
def test_transformers_layers_pass_in_bfloat16(name):
    groups = {"n_routed_experts": 32, "n_group": 8, "topk_group": 2, "first_k_dense_replace": 0}
    model = tiny_model(name, **groups if name == "glm4_moe" else MANY_EXPERTS[name])
    reference = Reference(model)
    model.to(torch.bfloat16).set_experts_implementation("eager")
    assert reference.error(GenericRunner(PagedDecoder(model), OPTIONS)) < 0.1


def with_router(**fields):
    return lambda part: part._replace(router=part.router._replace(**fields))


@pytest.mark.parametrize(
    ("name", "plant"),
    [
        ("qwen3_5_moe", with_router(renormalize=False)),
        ("qwen3_5_moe", with_router(sigmoid=True)),
        ("qwen3_5_moe", with_router(top_k=1)),
        ("qwen3_5_moe", with_router(choice_bias=torch.arange(32.0))),
        ("qwen3_5_moe", lambda part: part._replace(shared_gate=None)),
        ("qwen3_5_moe", lambda part: part._replace(activation=Activation("relu2"))),
        ("nemotron_h", with_router(choice_bias=None)),
        ("nemotron_h", with_router(scale=1.2)),
        ("gemma4_moe", with_router(expert_scales=None)),
    ],
)
def test_a_fault_in_one_layer_of_experts_is_caught(monkeypatch, name, plant):
    def faulty(model):
        decoder = describe(model)
        layers = [list(layer) for layer in decoder.layers]
        last = [layer for layer in layers if isinstance(layer[-1].part, Moe)][-1]
        last[-1] = last[-1]._replace(part=plant(last[-1].part))
        return decoder._replace(layers=layers)

    monkeypatch.setattr(lower, "describe", faulty)
    with pytest.raises(NotFusable, match=r"off transformers' forward pass|another number of experts"):
        fused_runner(tiny_model(name, **MANY_EXPERTS[name]))


def test_a_fault_that_only_the_graphs_have_is_caught():
    class Runner(GenericRunner):
        captured = True

        @contextmanager
        def uncaptured(self):
            self.captured = False
            yield

        def forward(self, segments):
            return super().forward(segments).roll(int(self.captured), 0)

    model = tiny_model("qwen3_moe")
    assert Reference(model).error(Runner(PagedDecoder(model), OPTIONS)) > 0.5


def test_nan_from_an_expert_is_caught():
    model = tiny_model("qwen3_moe")
    reference = Reference(model)
    next(filter(holds_experts, model.modules())).down_proj.fill_(torch.nan)
    assert not reference.error(GenericRunner(PagedDecoder(model), OPTIONS)) <= reference.tolerance
