"""Every family on the kernels: transformers' logits, and the same bits however a sequence is run."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from formwork.engine.cache.specs import StatePlan
from formwork.engine.families import FAMILIES
from formwork.engine.weights.skeleton import language_config
from tests.engine.cpu.runners import fused_runner, relative_error, shared_model, shared_runner
from tests.engine.models.caches import Caches
from tests.engine.models.tiny import (
    TEXT_MODELS,
    random_tokens,
    reference_logits,
    run,
    run_alone,
    tiny_config,
    tiny_model,
)

MODEL_TYPES = {name for family in FAMILIES if family.describe for name in family.model_types} - {"gemma2"}
NAMES = [*(name for name, (model_type, _) in TEXT_MODELS.items() if model_type in MODEL_TYPES), "ministral3"]
# The first spans two of attention's chunks.
SEQUENCES = [random_tokens(length, seed=length) for length in (300, 67, 9)]


def run_in_chunks(runner, tokens):
    sequence = Caches(runner).sequence(tokens)
    return torch.cat([run(runner, sequence.next(200)) for _ in range(0, len(tokens), 200)])


def test_every_family_has_a_tiny_model():
    assert {language_config(tiny_config(name)).model_type for name in NAMES} == MODEL_TYPES


@pytest.mark.parametrize("name", NAMES)
def test_logits_are_transformers_own(name):
    expected = reference_logits(shared_model(name), SEQUENCES[0])
    assert relative_error(run_in_chunks(shared_runner(name, "float32"), SEQUENCES[0]), expected) < 1e-4
    # The median, because rounding may send the odd token to another expert.
    errors = (run_in_chunks(shared_runner(name), SEQUENCES[0]) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < 0.005


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mistral", {"sliding_window": 270}),
        ("llama", {"head_dim": 512, "hidden_act": "gelu_pytorch_tanh"}),
        ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [0], "num_experts": 37}),
        ("lfm2_moe", {"conv_bias": True, "conv_L_cache": 12, "norm_topk_prob": False}),
        ("gpt_oss", {"num_local_experts": 5, "swiglu_limit": 0.5}),
        ("granite4_h", {"mamba_proj_bias": True, "mamba_n_groups": 3, "time_step_limit": (0.5, 1.0)}),
        ("qwen3_5", {"linear_key_head_dim": 48, "linear_value_head_dim": 96, "linear_conv_kernel_dim": 2}),
    ],
)
def test_settings_that_the_tiny_models_lack(name, settings):
    model = tiny_model(name, max_position_embeddings=512, **settings)
    logits = run_in_chunks(fused_runner(model, "float32"), SEQUENCES[0])
    assert relative_error(logits, reference_logits(model, SEQUENCES[0])) < 1e-4


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("mistral", "float32"),
        ("qwen2", "16-bit"),
        ("qwen3", "int8"),
        ("gemma4", "16-bit"),
        ("gpt_oss", "16-bit"),
        ("lfm2", "16-bit"),
        ("qwen3_5_moe", "int8"),
        ("nemotron_h", "16-bit"),
    ],
)
@settings(max_examples=4, phases=[Phase.generate], deadline=None)
@given(random=st.randoms(use_true_random=True))
def test_a_row_has_the_same_bits_in_any_batch_chunking_or_replay(name, precision, random):
    runner = shared_runner(name, precision)
    expected = [run_in_chunks(runner, tokens) for tokens in SEQUENCES]
    caches = Caches(runner)
    sequences = {caches.sequence(tokens): logits for tokens, logits in zip(SEQUENCES, expected, strict=True)}
    while unfinished := [each for each in sequences if each.computed < len(each.tokens)]:
        segments, wanted = [], []
        for sequence in random.sample(unfinished, random.randint(1, len(unfinished))):
            start, rejected = sequence.computed, random.choice([0, 0, 1, 5])
            if rejected:
                accepted = sequence.tokens[start:][: random.randint(0, 4)]
                segment = sequence.draft(accepted + random_tokens(rejected, seed=start))
                sequence.roll_back(rejected)
            else:
                segment = sequence.next(random.choice([1, 2, 7, 80]), tentative=random.choice([0, 3, 20]))
            offsets = [offset for offset in range(len(segment.tokens) - rejected) if random.random() < 0.7]
            segments.append(segment._replace(logit_offsets=offsets))
            wanted.append(sequences[sequence][start:][offsets])
        assert torch.equal(run(runner, *segments), torch.cat(wanted))


@pytest.mark.parametrize("name", ["qwen3_5", "granite4_h"])
def test_each_save_of_a_pass_can_be_resumed(name):
    runner, tokens = shared_runner(name), SEQUENCES[1]
    expected = run_alone(runner, tokens)
    sequence = Caches(runner).sequence(tokens)
    head, rest = sequence.next(20), sequence.next()
    run(runner, head._replace(state=StatePlan(None, 0, ((10, 0),), 0, keep_from=10)))
    # At the source's own position, inside the replay, twice at one position, and over the source.
    saves = ((10, 1), (11, 2), (21, 3), (21, 0), (40, 4))
    run(runner, rest._replace(state=StatePlan(0, 10, saves, 0, keep_from=len(tokens))))
    for position, slot in saves:
        plan = StatePlan(slot, position, (), 1, keep_from=len(tokens))
        resumed = rest._replace(tokens=tokens[position:], start=position, logit_offsets=[0, 5], state=plan)
        assert torch.equal(run(runner, resumed), expected[[position, position + 5]])


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4"])
def test_the_thread_count_does_not_change_the_bits(name):
    results = []
    usual = torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(run_alone(fused_runner(shared_model(name)), SEQUENCES[1]))
    finally:
        torch.set_num_threads(usual)
    assert torch.equal(*results)


def test_a_pass_of_more_rows_than_a_product_takes_at_once():
    runner = fused_runner(shared_model("gpt_oss"), step_tokens=300)
    assert torch.equal(run_alone(runner, SEQUENCES[0]), run_in_chunks(shared_runner("gpt_oss"), SEQUENCES[0]))
