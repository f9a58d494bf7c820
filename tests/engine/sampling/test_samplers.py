"""Every kind of sampler against the reference."""

import math
import random

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from formwork.engine.protocols import BAD_LOGITS, NO_LEGAL_TOKEN, SampleRow
from formwork.engine.request import SamplingParams
from tests.engine.devices import INTERPRETED
from tests.engine.sampling.reference import assert_drawn, logprobs, only, probabilities

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
LAST_UNIFORM = math.nextafter(1, 0)
SETTINGS = [
    SamplingParams(temperature=0),
    SamplingParams(),
    SamplingParams(temperature=0.6),
    SamplingParams(top_k=7),
    SamplingParams(temperature=1.3, top_p=0.8),
    SamplingParams(min_p=0.05),
    SamplingParams(temperature=0.9, top_k=40, top_p=0.9, min_p=0.01),
]


def random_logits(rows, vocab_size, dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    return (3 * torch.randn(rows, vocab_size)).to(dtype)


def tokens(samples):
    return [sample.token for sample in samples]


@pytest.mark.parametrize(
    ("vocab_size", "dtype"),
    [(33, torch.float32), (4096, torch.float16), (8229, torch.bfloat16), (12301, torch.float32)],
)
def test_a_mixed_batch_follows_the_reference(sample, vocab_size, dtype):
    uniforms = random.Random(vocab_size)
    cases = [(sampling, share) for sampling in SETTINGS for share in (None, 0.9, 0.02)]
    logits = random_logits(len(cases), vocab_size, dtype)
    rows = [SampleRow(sampling, uniforms.random()) for sampling, _ in cases]
    legal = [share and (torch.rand(vocab_size) < share) | only(vocab_size, 31) for _, share in cases]
    for row_logits, flags in zip(logits, legal, strict=True):
        if flags is not None:
            row_logits[~flags] = torch.tensor([math.nan, math.inf, 1e4]).to(dtype)[uniforms.randrange(3)]
    for token, *case in zip(tokens(sample(logits, rows, legal)), logits, rows, legal, strict=True):
        assert_drawn(token, *case)


@settings(max_examples=12 if INTERPRETED else 60, suppress_health_check=list(HealthCheck))
@given(
    vocab_size=st.integers(8, 1500),
    seed=st.integers(0, 2**16),
    uniform=st.floats(0, 1, exclude_max=True),
    sampling=st.builds(
        SamplingParams,
        temperature=st.sampled_from([0, 0.3, 1, 2]),
        top_k=st.integers(0, 2000),
        top_p=st.sampled_from([1, 0.95, 0.5, 0.01]),
        min_p=st.sampled_from([0, 0.1, 1]),
        presence_penalty=st.floats(-2, 2),
        frequency_penalty=st.floats(-2, 2),
        repetition_penalty=st.floats(0.5, 2),
        logit_bias=st.dictionaries(st.integers(0, 7), st.floats(-10, 10)),
    ),
    history=st.lists(st.lists(st.integers(1, 7), max_size=6), min_size=3, max_size=3),
)
def test_any_settings_follow_the_reference(sample, vocab_size, seed, uniform, sampling, history):
    logits = random_logits(1, vocab_size, seed=seed)
    logits[0, :8] += 5
    legal = (torch.rand(vocab_size) < 0.7) | only(vocab_size, 0)
    row = SampleRow(sampling, uniform, *history)
    assert_drawn(sample(logits, [row], [legal])[0].token, logits[0], row, legal)


@pytest.mark.parametrize("sampling", SETTINGS[2:3] if INTERPRETED else SETTINGS[1:])
def test_draws_have_the_right_distribution(sample, sampling):
    draws = 150 if INTERPRETED else 3000
    logits = random_logits(1, 1100)
    legal = torch.rand(1100) < 0.5
    uniforms = random.Random(1)
    rows = [SampleRow(sampling, uniforms.random()) for _ in range(draws)]
    drawn = tokens(sample(logits.repeat(draws, 1), rows, [legal] * draws))

    counts = torch.bincount(torch.tensor(drawn), minlength=1100).double()
    expected = probabilities(logits[0], rows[0], legal) * draws
    assert counts[expected == 0].sum() == 0
    # The test needs several draws in each class, so the rare tokens join the least of the common ones.
    common = expected > expected[expected >= 5].min()
    seen, due = (torch.cat([values[common], values[~common].sum()[None]]) for values in (counts, expected))
    chi_square = ((seen - due) ** 2 / due).sum()
    p_value = torch.special.gammaincc(chi_square.new_tensor((len(due) - 1) / 2), chi_square / 2)
    assert p_value > 0.001


@pytest.mark.parametrize("vocab_size", [64, 4133])
def test_one_legal_token_is_chosen_wherever_it_is(sample, vocab_size):
    places = [0, 31, 32, 63, vocab_size - 1]
    cases = [(place, sampling) for place in places for sampling in (SETTINGS[0], SETTINGS[1], SETTINGS[-1])]
    rows = [SampleRow(sampling, 0.7) for _, sampling in cases]
    samples = sample(random_logits(len(rows), vocab_size), rows, [only(vocab_size, p) for p, _ in cases])
    assert tokens(samples) == [place for place, _ in cases]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("step", [3, 200], ids=["dense", "sparse"])
def test_extreme_settings_never_choose_a_blocked_token(sample, dtype, step):
    extremes = [
        SamplingParams(temperature=1e-30),
        SamplingParams(temperature=1e-320, top_p=0.5),
        SamplingParams(temperature=1e300),
        SamplingParams(temperature=1e30, top_p=1e-300),
        SamplingParams(top_k=2**40),
        SamplingParams(top_k=1000, top_p=LAST_UNIFORM),
        SamplingParams(top_p=0),
        SamplingParams(min_p=1),
        SamplingParams(min_p=1e-300),
        SamplingParams(logit_bias={0: 100, 1199: 100, 1: -100}),
        SamplingParams(repetition_penalty=1e-300),
    ]
    rows = [SampleRow(sampling, u, output=[0, 1]) for sampling in extremes for u in (0, LAST_UNIFORM)]
    legal = only(1200, *range(1, 1199, step))
    logits = random_logits(len(rows), 1200, dtype)
    logits[:, ~legal] = 6e4
    assert all(token >= 0 and legal[token] for token in tokens(sample(logits, rows, [legal] * len(rows))))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_legal_token_with_the_lowest_finite_logit_beats_every_blocked_one(sample, dtype):
    logits = random_logits(len(SETTINGS), 40, dtype)
    logits[:, 35] = torch.finfo(dtype).min
    rows = [SampleRow(sampling, 0.5) for sampling in SETTINGS]
    assert tokens(sample(logits, rows, [only(40, 35)] * len(rows))) == [35] * len(rows)


def test_the_ends_of_the_unit_interval_reach_the_first_and_last_legal_tokens(sample):
    rows = [SampleRow(SamplingParams(), uniform) for uniform in (0, 0.5001, LAST_UNIFORM)]
    legal = only(13000, *range(4100, 8300))
    assert tokens(sample(torch.zeros(3, 13000), rows, [legal] * 3)) == [4100, 6200, 8299]


def test_ties_are_kept_together_and_greedy_takes_the_first(sample):
    logits = torch.tensor([[0.0, 2, 1, 2, 2, 0]]).repeat(4, 1)
    cases = [
        SamplingParams(top_k=2),
        SamplingParams(top_p=0.1),
        SamplingParams(temperature=0),
        SamplingParams(top_k=1),
    ]
    assert tokens(sample(logits, [SampleRow(sampling, 0.99) for sampling in cases])) == [4, 4, 1, 1]


@pytest.mark.parametrize("sampling", [SETTINGS[0], SETTINGS[1], SETTINGS[-1], SamplingParams(logprobs=2)])
def test_a_row_that_cannot_be_sampled_says_why_and_harms_no_other(sample, sampling):
    logits = random_logits(7, 70)
    logits[0, 69], logits[1, 3], logits[2], logits[3, 5] = math.nan, math.inf, -math.inf, math.nan
    rows = [SampleRow(sampling, 0.5)] * 5 + [SampleRow(sampling, 0.5, banned=[4]), SampleRow(sampling, 0.5)]
    legal = [None, None, None, only(70, 5, 6), only(70), only(70, 4), None]
    *failed, last = tokens(sample(logits, rows, legal))
    assert failed == [BAD_LOGITS] * 4 + [NO_LEGAL_TOKEN] * 2
    assert_drawn(last, logits[6], rows[6])


@pytest.mark.parametrize("dtype", DTYPES)
def test_logprobs_come_after_the_mask_and_penalties_and_before_temperature(sample, dtype):
    penalized = SamplingParams(0.3, top_k=2, logprobs=3, frequency_penalty=0.01, logit_bias={8: 6})
    rows = [
        SampleRow(penalized, 0.4, output=[8, 8, 2], banned=[9]),
        SampleRow(SamplingParams(), 0.4),
        SampleRow(SamplingParams(logprobs=0), 0.4, fixed=12),
        SampleRow(SamplingParams(temperature=0, logprobs=20), 0.4),
    ]
    logits = random_logits(4, 300, dtype)
    legal = [torch.arange(300) % 2 == 0, None, None, only(300, 31, 200)]
    samples = sample(logits, rows, legal)
    assert samples[1].logprobs is None
    assert samples[2].token == 12
    for index, count in [(0, 3), (2, 0), (3, 2)]:
        expected = logprobs(logits[index], rows[index], legal[index])
        token, reported = samples[index].token, samples[index].logprobs
        assert reported.chosen == pytest.approx(float(expected[token]), abs=1e-4)
        best = pytest.approx(expected.topk(count).values.tolist(), abs=1e-4)
        assert [value for _, value in reported.top] == best
        assert [float(expected[other]) for other, _ in reported.top] == best


def test_a_row_gets_the_same_token_alone_as_in_a_batch(sample):
    cases = [*SETTINGS, SamplingParams(logit_bias={3: 9})]
    logits = random_logits(len(cases), 4200, torch.bfloat16)
    rows = [SampleRow(sampling, 0.37) for sampling in cases]
    legal = [torch.rand(4200) < 0.5 if index % 2 else None for index in range(len(cases))]
    alone = [sample(logits[i : i + 1], [rows[i]], [legal[i]])[0] for i in range(len(cases))]
    assert sample(logits, rows, legal) == alone


def test_an_empty_batch_gives_nothing(sample):
    assert sample(torch.empty(0, 40), []) == []


def test_a_row_can_measure_what_its_mask_removed(sample):
    logits = torch.tensor([[0.5, 0.3, 0.15, 0.05]]).log().repeat(3, 1) + 7
    row = SampleRow(SamplingParams(temperature=0, logprobs=1), 0.5, measures_mask=True)
    samples = sample(logits, [row] * 3, [only(4, 1, 3), only(4, 0, 2), None])
    assert tokens(samples) == [1, 0, 0]
    assert [math.exp(each.logprobs.legal) for each in samples] == pytest.approx([0.35, 0.65, 1], abs=1e-4)
    assert [each.logprobs.blocked_best for each in samples] == [
        (0, pytest.approx(math.log(0.5), abs=1e-4)),
        None,
        None,
    ]
