"""Tensor-parallel shards through the fused layers and the packed weights, against the whole model."""

import pytest
import torch

from formwork.engine.gpu.build import load_model
from formwork.engine.gpu.fused.build import fused_body
from formwork.engine.gpu.fused.experts import fuse_experts
from formwork.engine.gpu.runner import TritonRunner
from formwork.engine.models.decoder import PagedDecoder
from formwork.engine.parallel.hooks import join_ranks
from tests.engine.devices import INTERPRETED, KERNEL_DEVICE, NEEDS_KERNELS
from tests.engine.gpu.models import OPTIONS
from tests.engine.models import tiny
from tests.engine.parallel.threads import on_ranks

pytestmark = NEEDS_KERNELS

TOKENS = [3, 199]
FAMILIES = {"qwen3_5_moe": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}}
if not INTERPRETED:
    FAMILIES |= {
        name: {} for name in ("llama3", "phi3", "gemma4", "gemma4_moe", "gpt_oss", "granite4_h", "nemotron_h")
    }


def logits_of_ranks(model, quantize=None):
    def run(shard, group):
        options = OPTIONS.model_copy(update={"dtype": "float32", "quantize": quantize})
        model = load_model(shard, options, KERNEL_DEVICE)
        join_ranks(shard, group, model)
        decoder = PagedDecoder(model)
        fuse_experts(model)
        decoder.fused = fused_body(decoder)
        # A graph can't hold gloo's collectives.
        return tiny.run_alone(TritonRunner(decoder, options, capture=False), TOKENS).cpu()

    return on_ranks(model, 2, run)


@pytest.mark.parametrize("name", FAMILIES)
def test_fused_shards_give_the_whole_models_logits(name):
    model = tiny.tiny_model(name, **FAMILIES[name])
    expected = tiny.reference_logits(model, TOKENS)
    torch.testing.assert_close(logits_of_ranks(model), [expected] * 2, rtol=0, atol=5e-4)


def test_quantized_shards_stay_near_the_whole_models_logits():
    model = tiny.tiny_model("llama", num_hidden_layers=1, hidden_size=128, intermediate_size=256)
    expected, (first, second) = tiny.reference_logits(model, TOKENS), logits_of_ranks(model, "int8")
    assert torch.equal(first, second)
    assert 1e-4 < (first - expected).norm() / expected.norm() < 0.05
