"""Shards against the whole model."""

import gguf
import pytest
import torch

from formwork.engine import module_runners
from formwork.engine.errors import ModelRefused
from formwork.engine.families import FAMILIES
from formwork.engine.options import EngineOptions
from formwork.engine.parallel.checkpoint import ShardedCheckpoint
from formwork.engine.parallel.cuts import Rank, take_columns
from formwork.engine.parallel.runner import _check_alike, rank_devices
from formwork.engine.protocols import RunnerInfo
from formwork.engine.weights.quantized import (
    ConcatenatedMatrix,
    Float8Matrix,
    GgmlMatrix,
    IntegerMatrix,
    PermutedMatrix,
    dequantize,
)
from formwork.engine.weights.skeleton import language_config
from tests.engine.models import tiny
from tests.engine.models.adapters import merged, random_adapter
from tests.engine.models.caches import Caches
from tests.engine.parallel.threads import on_ranks
from tests.engine.weights.memory import MemoryCheckpoint

OPTIONS = EngineOptions(device="cpu", dtype="float32", kv_cache_tokens=128)
# Each rank's first and last tokens, and those that both hold.
TOKENS = [*tiny.random_tokens(10), 0, 50, 51, 100, 101, 102, 152, 153, 199]
MODEL_TYPES = {name for each in FAMILIES if each.tensor_parallel is not None for name in each.model_types}
MODELS = {
    **{name: {} for name in tiny.TEXT_MODELS if tiny.TEXT_MODELS[name][0] in MODEL_TYPES},
    "qwen2": {"num_attention_heads": 6},
    "deepseek_v3": {"first_k_dense_replace": 1, "n_routed_experts": 16, "moe_intermediate_size": 32},
    "ministral3": {},
}


def logits_of_ranks(model, count, adapters=(), **fields):
    def run(shard, group):
        runner = module_runners.build_shard_runner(shard, list(adapters), OPTIONS, group)
        sequence = Caches(runner).sequence(TOKENS, **fields)
        return torch.cat([tiny.run(runner, sequence.next(tokens)) for tokens in (11, None)])

    return on_ranks(model, count, run)


def assert_all_give(logits, expected):
    torch.testing.assert_close(logits, [expected] * len(logits), rtol=0, atol=5e-4)


def test_every_listed_family_is_compared():
    assert {language_config(tiny.tiny_config(name)).model_type for name in MODELS} == MODEL_TYPES


@pytest.mark.parametrize("name", MODELS)
def test_two_ranks_give_the_whole_models_logits(name):
    model = tiny.tiny_model(name, **MODELS[name])
    assert_all_give(logits_of_ranks(model, 2), tiny.reference_logits(model, TOKENS))


def test_more_ranks_than_kv_heads():
    model = tiny.tiny_model("phi3")
    assert_all_give(logits_of_ranks(model, 4), tiny.reference_logits(model, TOKENS))


def test_an_adapter_is_cut_with_its_weights():
    model = tiny.tiny_model("phi3")
    adapter = random_adapter(model, ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"], 0)
    expected = tiny.reference_logits(merged(model, adapter), TOKENS)
    assert_all_give(logits_of_ranks(model, 2, [adapter], adapter=0), expected)


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "qwen3_5", "gpt_oss"])
def test_a_rank_holds_its_share_of_the_weights(name):
    whole = MemoryCheckpoint(tiny.tiny_model(name))
    shard = ShardedCheckpoint(whole, Rank(1, 2))
    own, total = (sum(each.tensor(key).numel() for key in each.shapes) for each in (shard, whole))
    assert 0.5 < own / total < 0.51


def test_quantized_columns_keep_their_values_and_where_possible_their_form():
    torch.manual_seed(0)
    values, scales = torch.randint(16, (6, 192), dtype=torch.uint8), torch.rand(6, 3)
    integers = IntegerMatrix(values, scales, torch.randint(16, (6, 3), dtype=torch.int16), 64, 4)
    floats = Float8Matrix(values.to(torch.float8_e4m3fn), scales[:, :1], 192)
    kind = gguf.GGMLQuantizationType.Q8_0
    blocks = GgmlMatrix(torch.from_numpy(gguf.quantize(torch.randn(6, 192).numpy(), kind)), kind)
    cases = [(each, slice(96, 192), type(each)) for each in (integers, floats, blocks)] + [
        (ConcatenatedMatrix((integers, floats)), slice(48, 96), ConcatenatedMatrix),
        (blocks, slice(48, 96), torch.Tensor),
        (PermutedMatrix(integers, torch.randperm(192)), slice(0, 96), torch.Tensor),
    ]
    for matrix, run, form in cases:
        columns = take_columns(matrix, run)
        assert type(columns) is form
        assert torch.equal(dequantize(columns), matrix.dequantize()[:, run])


@pytest.mark.parametrize(
    ("name", "settings", "options", "reason"),
    [
        ("gpt2", {}, {}, "does not support this architecture"),
        ("llama", {}, {"tensor_parallel": 3}, "3 does not divide its 4 attention heads"),
        ("llama", {"num_attention_heads": 6, "num_key_value_heads": 3}, {}, "its 3 KV heads"),
        ("llama", {"intermediate_size": 417}, {}, "its 417 MLP channels"),
        ("llama", {}, {"quantize": "int8"}, "exclude each other"),
    ],
)
def test_one_sentence_refuses_what_cannot_be_sharded(name, settings, options, reason):
    with pytest.raises(ModelRefused, match=rf"^Can't serve [^\n.]*{reason}\.$"):
        tiny.runner_for(tiny.tiny_model(name, **settings), **{"tensor_parallel": 2} | options)


def test_ranks_take_consecutive_cards(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert [device.index for device in rank_devices(torch.device("cuda:2"), 2)] == [2, 3]
    with pytest.raises(ModelRefused, match="needs cuda:3 to cuda:4"):
        rank_devices(torch.device("cuda:3"), 2)


def test_ranks_that_would_pad_their_passes_differently_are_refused():
    def infos(*graphs):
        return [
            RunnerInfo(f"cuda:{n} with {each} graphs", 9, 64, 8, 8, 8, 8) for n, each in enumerate(graphs)
        ]

    _check_alike(infos(7, 7))
    with pytest.raises(ModelRefused, match="with 6 graphs"):
        _check_alike(infos(7, 6))
