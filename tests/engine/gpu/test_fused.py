"""The fused layers against transformers' own forward pass, on tiny random models."""

from functools import partial

import pytest
import torch
from transformers.activations import ACT2FN

from formwork.engine.gpu.fused.build import fuse_checked
from formwork.engine.gpu.fused.experts import Experts, group_choices
from formwork.engine.gpu.fused.router import Router
from formwork.engine.gpu.runner import TritonRunner
from formwork.engine.models.decoder import PagedDecoder
from formwork.engine.models.lora import attach_adapters
from formwork.engine.models.parity import Reference
from formwork.engine.models.runner import GenericRunner
from formwork.engine.weights.modules import whole_model
from tests.engine.devices import INTERPRETED, KERNEL_DEVICE, KERNEL_DTYPES, NEEDS_KERNELS
from tests.engine.gpu.models import OPTIONS, fused_runner, tiny_model
from tests.engine.models import tiny
from tests.engine.models.adapters import merged, random_adapter
from tests.engine.models.caches import Caches
from tests.engine.vision.cases import image_case
from tests.engine.weights.memory import MemoryCheckpoint

pytestmark = NEEDS_KERNELS

assert_close = partial(torch.testing.assert_close, rtol=0, atol=5e-4, check_device=False)

ONE_LAYER = {"num_hidden_layers": 1}
SLIDING = {"sliding_window": 2}
ONE_SLIDING = {**ONE_LAYER, **SLIDING, "layer_types": ["sliding_attention"]}
ONE_OF_EACH = {"num_hidden_layers": 2}
FAMILIES = {
    "llama3": ONE_LAYER,
    "qwen3": {**ONE_SLIDING, "head_dim": 24},
    "smollm3": {},
    "phi3": ONE_LAYER,
    "ministral3": {
        **ONE_LAYER,
        "rope_parameters": tiny.MINISTRAL_ROPE
        | {"original_max_position_embeddings": 1, "factor": 256.0, "llama_4_scaling_beta": 0.5},
    },
    "granite": ONE_LAYER,
    "gemma2": ONE_SLIDING,
    "gemma3": SLIDING,
    "gemma4": SLIDING,
    "gemma4_moe": SLIDING,
    "gemma4_unified": SLIDING,
    "gpt_oss": {**ONE_SLIDING, "num_local_experts": 3, "swiglu_limit": 1.0},
    "qwen3_moe": ONE_LAYER,
    "qwen3_5_moe": {**ONE_OF_EACH, "layer_types": ["linear_attention", "full_attention"]},
    "lfm2_moe": {**ONE_OF_EACH, "layer_types": ["conv", "full_attention"]},
    "granite4_h": {**ONE_OF_EACH, "layer_types": ["mamba", "attention"], "mamba_n_heads": 3},
    "nemotron_h": {"num_hidden_layers": 4, "hybrid_override_pattern": "M*E-"},
}
"""The model families to test, which between them take every branch. A GPU runs the others too."""
if not INTERPRETED:
    FAMILIES |= {name: {} for name in ("llama", "mistral", "mixtral", "qwen2", "granite4", "granitemoe")}
    FAMILIES |= {name: {} for name in ("qwen3_5", "lfm2")}


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_gives_the_reference_logits(name):
    model, tokens = tiny.tiny_model(name, **FAMILIES[name]), tiny.random_tokens(3)
    runner = fused_runner(whole_model(MemoryCheckpoint(model), KERNEL_DEVICE, torch.float32))
    assert_close(tiny.run_alone(runner, tokens), tiny.reference_logits(model, tokens))


def test_adapters_of_some_of_the_joined_projections_share_a_pass():
    model, tokens = tiny.tiny_model("llama", **ONE_LAYER), tiny.random_tokens(2)
    adapters = [
        random_adapter(model, ["q_proj", "down_proj"], 0),
        random_adapter(model, ["v_proj", "up_proj"], 1),
    ]
    models = [model, *(merged(model, adapter) for adapter in adapters)]
    expected = torch.cat([tiny.reference_logits(each, tokens) for each in models])
    attach_adapters(model.to(KERNEL_DEVICE), adapters)
    runner = fused_runner(model, lora=["a=a", "b=b"])
    caches = Caches(runner)
    segments = [caches.sequence(tokens, adapter=adapter).next() for adapter in (None, 0, 1)]
    assert_close(tiny.run(runner, *segments), expected)


async def test_an_image_with_its_positions_and_its_states_for_later_layers(tmp_path):
    case = await image_case("qwen3_vl", tmp_path, [(16, 16)])
    runner = fused_runner(whole_model(case.checkpoint, KERNEL_DEVICE, torch.float32))
    count = case.images.spans[0].end + 1
    logits = tiny.run(runner, Caches(runner).sequence(case.tokens, images=case.images).next(count))
    assert_close(logits, case.logits[:count])


def test_joined_projections_keep_one_copy_of_their_weights():
    model = tiny_model()
    fused_runner(model)
    attention = model.model.layers[0].self_attn
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    assert len({each.weight.untyped_storage().data_ptr() for each in projections}) == 1


def checked_decoder(model):
    reference, decoder = Reference(model), PagedDecoder(model)
    with torch.inference_mode():
        fuse_checked(decoder, reference, lambda: TritonRunner(decoder, OPTIONS, capture=False))
    return decoder, reference


def test_fused_layers_that_differ_from_the_model_give_way_to_the_unfused_ones(monkeypatch, caplog):
    monkeypatch.setitem(ACT2FN, "silu", torch.nn.Tanh)
    model = tiny_model("mixtral", num_hidden_layers=1, num_local_experts=2)
    decoder, reference = checked_decoder(model)
    assert "off transformers' forward pass" in caplog.text
    assert decoder.fused is None
    assert reference.error(GenericRunner(decoder, OPTIONS)) < 1e-4


def test_fused_routers_are_checked_under_the_reference_routing(monkeypatch, caplog):
    def tied_model():
        model = tiny.tiny_model("qwen3_moe", num_hidden_layers=1, num_experts=16)
        model.model.layers[0].mlp.gate.weight.zero_()
        return model.to(KERNEL_DEVICE)

    route = Router.__call__

    def route_to_neighbours(router, states):
        experts, weights = route(router, states)
        return (experts + 1) % 4, weights

    monkeypatch.setattr(Router, "__call__", route_to_neighbours)
    decoder, reference = checked_decoder(tied_model())
    assert decoder.fused and reference.error(TritonRunner(decoder, OPTIONS)) < 1e-3
    decoder, _ = checked_decoder(tiny.tiny_model("qwen3_moe", num_hidden_layers=1).to(KERNEL_DEVICE))
    assert decoder.fused is None and "off transformers' forward pass" in caplog.text


def test_another_family_keeps_its_layers_and_gets_the_experts_kernels(caplog):
    model = tiny.tiny_model("glm4_moe", num_hidden_layers=1, first_k_dense_replace=0).to(KERNEL_DEVICE)
    checked_decoder(model)
    assert "don't cover the architecture glm4_moe" in caplog.text
    assert isinstance(model.model.layers[0].mlp.experts.forward, Experts)


@pytest.mark.parametrize(("tokens", "experts"), [(1, 9), (700, 4)])
def test_each_choice_is_in_one_tile_of_its_expert(tokens, experts):
    choices = (torch.rand(tokens, 2, generator=torch.Generator().manual_seed(0)) ** 3 * experts).int()
    order, tiles, tile_tokens = group_choices(choices.to(KERNEL_DEVICE), experts)
    found = [
        (choice, expert)
        for expert, start, end in tiles.tolist()
        for choice in order[start:end][:tile_tokens].tolist()
    ]
    assert sorted(found) == list(enumerate(choices.flatten().tolist()))


@pytest.mark.filterwarnings("ignore:.*encountered")
def test_a_row_of_nan_still_chooses_real_experts():
    logits = torch.tensor([[torch.nan] * 3, [1.0, -torch.inf, 2.0]], device=KERNEL_DEVICE)
    choices, _ = Router(lambda states: states, top_k=3)(logits)
    assert choices.tolist() == [[0, 1, 2], [2, 0, 1]]


if not INTERPRETED:

    @pytest.mark.parametrize("dtype", KERNEL_DTYPES[1:])
    @pytest.mark.parametrize("name", FAMILIES)
    def test_each_family_passes_the_start_up_check_in_16_bits_and_has_all_its_graphs(name, dtype, caplog):
        model = whole_model(MemoryCheckpoint(tiny.tiny_model(name, **FAMILIES[name])), KERNEL_DEVICE, dtype)
        decoder, reference = checked_decoder(model)
        assert reference.error(TritonRunner(decoder, OPTIONS)) < reference.tolerance
        assert "slower" not in caplog.text
