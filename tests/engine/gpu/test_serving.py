"""Whole engines on a card, loaded as the command loads them: no device is named, and no precision."""

import asyncio
import gc
import json
import re
from itertools import product

import httpx
import jsonschema_rs
import pytest
import torch
from gguf import GGMLQuantizationType
from safetensors.torch import save_file

from benchmarks.launch import launch
from formwork.engine import families, loading
from formwork.engine.core.stepper import Overlap
from formwork.engine.errors import ModelRefused
from formwork.engine.gpu.attention import TritonAttention
from formwork.engine.models.fp8_cache import FP8_CACHE
from formwork.engine.models.parity import lone_segment
from formwork.engine.options import EngineOptions
from formwork.engine.protocols import Masks, SampleRow
from formwork.engine.request import Request, SamplingParams
from formwork.engine.speculative.overlap import OverlapChooser
from formwork.engine.weights.checkpoint import open_checkpoint
from formwork.engine.weights.modules import whole_model
from formwork.grammar.constraints import JsonSchema, Regex
from tests import stand_in
from tests.engine.devices import NEEDS_GPU, NEEDS_STAND_IN
from tests.engine.gpu.test_fused import FAMILIES, ONE_LAYER
from tests.engine.models import tiny
from tests.engine.models.adapters import merged, random_adapter
from tests.engine.models.saved import save_tiny_model
from tests.engine.scripted import generate
from tests.engine.vision.cases import Noise, image_case, save_multimodal_model
from tests.engine.weights import test_methods
from tests.engine.weights.gguf_files import VOCABULARY, random_llama, write_gguf

if stand_in.ACTIVE:
    from tests.stand_in.card import CARDS, setting, thread

pytestmark = NEEDS_GPU

PROMPT = [5, 60, 130]
PATTERN = "[a-f] is [g-m]"
EVERY_FAMILY = dict.fromkeys(("mixtral", "qwen2"), ONE_LAYER) | FAMILIES
# The interpreter takes each head of a recurrence in turn.
FEWER_HEADS = {
    "qwen3_5_moe": {"linear_num_key_heads": 1, "linear_num_value_heads": 1},
    "nemotron_h": {"mamba_num_heads": 1, "n_groups": 1},
}
EVERY_FAMILY |= {name: FAMILIES[name] | sizes for name, sizes in FEWER_HEADS.items()}


def on_stand_in(test):
    for mark in NEEDS_STAND_IN:
        test = mark(test)
    return test


def load(model, **options):
    return loading.load_engine(EngineOptions(model=str(model), **{"step_tokens": 8} | options))


def error(result, logits):
    """How far the best tokens' logprobs are off on average. Unrelated weights are off by about 2."""
    expected = logits.log_softmax(1)
    rows = zip(result.tokens, expected[-len(result.tokens) - 1 :], strict=False)
    gaps = [abs(value - row[token].item()) for each, row in rows for token, value in each.logprobs.top]
    return sum(gaps) / len(gaps)


def free_request(prompt=PROMPT, **fields):
    return Request(prompt, SamplingParams(seed=0, logprobs=8), max_tokens=2, ignore_eos=True, **fields)


async def assert_serves(path, model, tolerance=0.1, **options):
    """Asserts that an engine serves from fused graphs, with transformers' logprobs and a valid reply."""
    async with load(path, **options) as engine:
        assert re.match(r"fused Triton layers.* on cuda:0 with 4 graphs", engine.info.description)
        constrained = Request([7], SamplingParams(seed=0, top_p=0.9), Regex("[a-f]"), max_tokens=2)
        free, reply = await asyncio.gather(generate(engine, free_request()), generate(engine, constrained))
    assert re.fullmatch("[a-f]", reply.text)
    assert error(free, tiny.reference_logits(model, PROMPT + free.ids)) < tolerance
    return engine.info.description


def test_the_default_command_serves_from_an_engine_in_its_own_process(tmp_path, capfd):
    save_tiny_model("granite4", tmp_path, **ONE_LAYER, layer_types=["attention"])
    properties = {"n": {"enum": [1, 2]}}
    schema = {"type": "object", "properties": properties, "required": ["n"], "additionalProperties": False}
    with launch("serve", str(tmp_path)) as server:
        assert any("engine.process" in str(each.cmdline()) for each in server.family())
        body = {"prompt": "Hi", "structured_outputs": {"json": schema, "whitespace": "compact"}}
        reply = httpx.post(f"{server.url}/v1/completions", json=body, timeout=200).raise_for_status()
    jsonschema_rs.validate(schema, json.loads(reply.json()["choices"][0]["text"]))
    log = capfd.readouterr().err
    assert re.search(r"fused Triton layers.* on cuda:0 with \d+ graphs, bfloat16", log), log
    assert not re.search("Stand-in fault|slower|Traceback", log), log


def test_no_fused_family_is_left_out():
    tested = {
        families.family_of(tiny.tiny_config(name).get_text_config().model_type).name for name in EVERY_FAMILY
    }
    assert tested == {family.name for family in families.FAMILIES if family.describe}


@pytest.mark.slow
@pytest.mark.parametrize("name", EVERY_FAMILY)
async def test_each_family(name, tmp_path):
    model, _ = save_tiny_model(name, tmp_path, **EVERY_FAMILY[name])
    await assert_serves(tmp_path, model)


@pytest.mark.slow
@pytest.mark.parametrize("case", test_methods.CASES)
async def test_each_format_of_quantized_checkpoint(case, tmp_path):
    model, _ = save_tiny_model("mistral", tmp_path, **ONE_LAYER, hidden_size=128, intermediate_size=128)
    await assert_serves(tmp_path, test_methods.save_quantized(model, tmp_path, *test_methods.CASES[case][:2]))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0"])
async def test_a_gguf_file(kind, tmp_path):
    architecture, metadata, tensors = random_llama()
    path = tmp_path / "model.gguf"
    write_gguf(path, architecture, metadata | VOCABULARY, tensors, GGMLQuantizationType[kind])
    checkpoint = open_checkpoint(EngineOptions(model=str(path)))
    await assert_serves(path, whole_model(checkpoint, torch.device("cpu"), torch.float32))


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0.1), ("fp8", 0.2), ("int4", 0.4)])
async def test_weights_that_are_quantized_as_they_load(precision, tolerance, tmp_path):
    model, _ = save_tiny_model("llama", tmp_path, **ONE_LAYER)
    assert "bfloat16" not in await assert_serves(tmp_path, model, tolerance, quantize=precision)


async def test_suppressed_tokens_beside_a_prompt_that_is_scored(tmp_path):
    _, tokenizer = save_tiny_model("llama", tmp_path, **ONE_LAYER)
    suppressed = list(range(10, len(tokenizer)))
    (tmp_path / "generation_config.json").write_text(json.dumps({"suppress_tokens": suppressed}))
    async with load(tmp_path) as engine:
        result = await generate(engine, free_request(score_from=1))
    assert max(result.ids) < 10
    assert min(each.chosen for each in result.finish.prompt_logprobs) > -20


async def test_a_kv_cache_in_fp8(tmp_path, monkeypatch):
    model, _ = save_tiny_model("llama", tmp_path, **ONE_LAYER)
    caches, store = set(), TritonAttention.store

    def watch(attention, *inputs):
        caches.add(attention._caches[0].dtype)
        store(attention, *inputs)

    monkeypatch.setattr(TritonAttention, "store", watch)
    await assert_serves(tmp_path, model, 0.2, kv_cache_dtype="fp8")
    assert FP8_CACHE in caches
    with pytest.raises(ModelRefused, match="fp8 needs a GPU"):
        load(tmp_path, kv_cache_dtype="fp8", device="cpu")


async def test_an_adapter_beside_its_base_model(tmp_path):
    model, _ = save_tiny_model("llama3", tmp_path, **ONE_LAYER)
    adapter, folder, tensors = random_adapter(model, ["v_proj", "down_proj"], 0), tmp_path / "adapter", {}
    for name, matrix in adapter.matrices.items():
        prefix = f"base_model.model.{name.removesuffix('.weight')}"
        tensors |= {f"{prefix}.lora_A.weight": matrix.a, f"{prefix}.lora_B.weight": matrix.b}
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 4}))
    async with load(tmp_path, lora=[f"mine={folder}"]) as engine:
        base, adapted = await asyncio.gather(*(generate(engine, free_request(adapter=n)) for n in (None, 0)))
    assert error(base, tiny.reference_logits(model, PROMPT + base.ids)) < 0.1
    logits = (tiny.reference_logits(each, PROMPT + adapted.ids) for each in (merged(model, adapter), model))
    assert error(adapted, next(logits)) < 0.1 < error(adapted, next(logits))


@pytest.mark.parametrize("name", ["qwen3_vl", pytest.param("gemma3_vl", marks=pytest.mark.slow)])
async def test_an_image(name, tmp_path):
    case = await image_case(name, tmp_path, [(16, 16)])
    async with load(tmp_path, step_tokens=32) as engine:
        text = f"Say\n{engine.tokenizer.decode([engine.vision.family.placeholder])}, so"
        prompt, images = await engine.vision.encode(engine.tokenizer.encode(text), [Noise(16, 16)])
        request = Request(prompt, SamplingParams(logprobs=8), max_tokens=1, ignore_eos=True, images=images)
        assert error(await generate(engine, request), case.logits[: len(prompt) + 1]) < 0.1


@pytest.mark.slow
async def test_every_way_to_overlap_steps_gives_the_same_replies(tmp_path, monkeypatch):
    save_tiny_model("llama", tmp_path, **ONE_LAYER)
    requests = [Request([5, n], SamplingParams(seed=n), Regex(PATTERN), max_tokens=9) for n in range(6, 8)]
    # These come to share their masks.
    flags = JsonSchema('{"type": "array", "items": {"type": "boolean"}, "minItems": 9}', whitespace="compact")
    requests += [Request([5, n], SamplingParams(seed=n), flags, max_tokens=9) for n in range(8, 10)]
    replies = []
    async with load(tmp_path, dtype="float32", device=f"cuda:{torch.cuda.device_count() - 1}") as engine:
        for overlap in Overlap:
            monkeypatch.setattr(OverlapChooser, "choose", lambda *_, chosen=overlap: chosen)
            replies.append(
                [each.text for each in await asyncio.gather(*(generate(engine, r) for r in requests))]
            )
    assert all(re.fullmatch(PATTERN, text) for text in replies[0][:2])
    assert all(text.startswith(("[true,", "[false,")) for text in replies[0][2:])
    assert replies == [replies[0]] * len(Overlap)


def sample_rows(engine, hidden, masked, **sampling):
    runner, sampler = engine._stepper._runner, engine._stepper._sampler
    masks = Masks(sampler.mask_buffer(len(hidden)), list(range(len(hidden)))) if masked else None
    rows = [SampleRow(SamplingParams(**sampling), 0.5)] * len(hidden)
    sampler.sample(runner.logits(hidden, masks), rows, masks)()


@on_stand_in
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama3", {"quantize": "int4"}),
        ("qwen3", {"quantize": "fp8", "kv_cache_dtype": "fp8"}),
        ("qwen3_5_moe", {"quantize": "int8"}),
    ],
)
async def test_no_size_of_step_compiles_a_kernel(name, options, tmp_path):
    """With graphs, and without them as for an image or a long prompt. The stand-in raises if one does."""
    save_tiny_model(name, tmp_path, **EVERY_FAMILY[name], max_position_embeddings=4096)
    async with load(tmp_path, step_tokens=None, max_running=2, **options) as engine:
        runner = engine._stepper._runner
        runner.close()
        sizes = [*range(1, 10), *(2**power + more for power in range(4, 11) for more in (-1, 0, 1, 16))]
        with setting(thread, "rehearsing", True):
            for size in sizes:
                rows = list(range(min(size, runner.info.max_logit_rows)))
                hidden = runner.forward([lone_segment(runner.info, [0] * size)._replace(logit_offsets=rows)])
                for masked, sampling in product((False, True), ({}, {"top_k": 5, "logit_bias": {1: 1}})):
                    sample_rows(engine, hidden, masked, **sampling)


@pytest.fixture
def full_card(monkeypatch):
    """A card so small that the caches take all that is not reserved, but for a margin of 1 MiB."""
    monkeypatch.setattr("formwork.engine.gpu.memory._MARGIN", 0.01)
    gc.collect()
    with setting(CARDS[0], "capacity", CARDS[0].allocated + (100 << 20)):
        yield


@on_stand_in
@pytest.mark.usefixtures("full_card")
async def test_a_full_card_has_room_to_sample_its_most_rows_with_penalties_and_logprobs(tmp_path):
    sizes = {"layer_types": ["full_attention"], "vocab_size": 8192, "max_position_embeddings": 4096}
    save_tiny_model("gemma2", tmp_path, **FAMILIES["gemma2"] | sizes)
    async with load(tmp_path, step_tokens=512, max_running=512) as engine:
        info = engine.info
        assert info.block_count * info.block_size < 512 * 4096
        with setting(thread, "rehearsing", True):
            segment = lone_segment(info, [0] * 512)._replace(logit_offsets=list(range(512)))
            hidden = engine._stepper._runner.forward([segment])
            sample_rows(engine, hidden, masked=True, logit_bias={1: 1}, logprobs=5)


@on_stand_in
@pytest.mark.usefixtures("full_card")
async def test_a_full_card_has_room_for_its_largest_image(tmp_path):
    _, _, processor = save_multimodal_model("qwen3_vl", tmp_path)
    processor.size.longest_edge = 240 * 240
    processor.save_pretrained(tmp_path)
    async with load(tmp_path, max_running=2048, max_context=1024) as engine:
        assert engine.info.block_count * engine.info.block_size < 2048 * 1024
        assert torch.cuda.mem_get_info()[0] < 20 << 20
        torch.cuda.reset_peak_memory_stats()
        prompt, _ = await engine.vision.encode([engine.vision.family.placeholder], [Noise(300, 300)])
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() > 2 << 20
    assert len(prompt) == 900
