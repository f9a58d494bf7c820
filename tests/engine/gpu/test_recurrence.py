"""The recurrences' kernels against the rule written out token by token, in float64."""

from functools import partial

import pytest
import torch
from torch.nn.functional import normalize, pad, silu, softplus

from formwork.engine.cache.specs import RecurrentSpec, StatePlan
from formwork.engine.gpu import recurrence
from formwork.engine.gpu.recurrence import TritonRecurrence
from formwork.engine.models.batch import pack
from formwork.engine.models.layers import Convolution, RecurrentLayer, ScanRule
from formwork.engine.models.recurrence import RecurrentCache
from formwork.engine.protocols import Segment
from tests.engine.devices import KERNEL_DEVICE, KERNEL_DTYPES, NEEDS_KERNELS

pytestmark = NEEDS_KERNELS

HEADS, KEY_DIM, VALUE_DIM, TAPS = 2, 12, 20, 4
CHANNELS = 2 * KEY_DIM + HEADS * VALUE_DIM
SPEC = RecurrentSpec(slot_count=4, ring_count=2, ring_tokens=8)


def random_rule(delta):
    torch.manual_seed(0)
    random = partial(torch.randn, device=KERNEL_DEVICE)
    convolution = Convolution(random(TAPS, CHANNELS) / 2, None if delta else random(CHANNELS))
    layer = RecurrentLayer(convolution, HEADS * (1 + delta), HEADS, KEY_DIM, VALUE_DIM)
    starts, rates = (0, KEY_DIM, 2 * KEY_DIM), torch.tensor([0.02, 0.3], device=KERNEL_DEVICE)
    return ScanRule(
        layer, delta, 1, starts, rates, random(HEADS), (0.2, 1.5), None if delta else random(HEADS)
    )


def by_token(rule, inputs):
    convolution = rule.layer.convolution
    mixed, gates = inputs.double().tensor_split([CHANNELS], 1)
    mixed = (pad(mixed, (0, 0, TAPS - 1, 0)).unfold(0, TAPS, 1) * convolution.weight.T).sum(-1)
    mixed = silu(mixed if convolution.bias is None else mixed + convolution.bias)
    state, outputs = mixed.new_zeros(HEADS, KEY_DIM, VALUE_DIM), []
    for row, gate in zip(mixed, gates, strict=True):
        query, key, value = row[:KEY_DIM], row[KEY_DIM : 2 * KEY_DIM], row[2 * KEY_DIM :].view(HEADS, -1)
        step = softplus(gate[:HEADS] + rule.step_bias).clamp(*rule.step_limits)
        state = state * torch.exp(-rule.decay_rates * step)[:, None, None]
        if rule.delta:
            query, key = normalize(query, dim=0) * KEY_DIM**-0.5, normalize(key, dim=0)
        update = gate[HEADS:, None].sigmoid() * (value - key @ state) if rule.delta else step[:, None] * value
        state = state + key[:, None] * update[:, None]
        outputs.append(query @ state + (0 if rule.delta else rule.skip[:, None] * value))
    return torch.stack(outputs).flatten(1)


def scanner(rule, inputs):
    """Runs passes over parts of one sequence, each given as (start, end, plan), and checks their outputs."""
    cache = RecurrentCache(rule.layer, SPEC, inputs.dtype, KERNEL_DEVICE)
    for unwritten in cache.states[:-1], cache.tails[:-1], cache.rings:
        unwritten.fill_(torch.nan)
    scan, expected = TritonRecurrence({rule.layer: cache}, SPEC), by_token(rule, inputs)
    tolerance = 2e-5 if inputs.dtype == torch.float32 else 1e-2

    def check(*parts):
        scan.load(pack([Segment([0] * (end - at), at, [0], [], state=plan) for at, end, plan in parts], 64))
        rows = [row for start, end, _ in parts for row in range(start, end)]
        output = scan(rule, pad(inputs[rows], (0, 0, 0, 1), value=torch.nan))
        assert (output[:-1] - expected[rows]).norm() < tolerance * expected[rows].norm()
        assert not output[-1].any()

    return check


@pytest.mark.parametrize("dtype", KERNEL_DTYPES[::2])
@pytest.mark.parametrize("delta", [True, False], ids=["delta", "mamba2"])
@pytest.mark.parametrize("short_tokens", [1, 11], ids=["mostly in chunks", "mostly by token"])
def test_saves_replays_and_forks(delta, dtype, short_tokens, monkeypatch):
    monkeypatch.setattr(recurrence, "_SHORT_TOKENS", short_tokens)
    monkeypatch.setattr(recurrence, "_SHORT_RUNS_AT_ONCE", 1)
    rule = random_rule(delta)
    check = scanner(rule, torch.randn(32, CHANNELS + rule.layer.gates).to(KERNEL_DEVICE, dtype))
    check((0, 24, StatePlan(None, 0, ((18, 0),), ring=1, keep_from=18)))
    # Two tokens are taken back. The source is copied, then overwritten while a later save needs its tail,
    # and the kept inputs wrap around the ring, onto the replayed ones.
    check((22, 29, StatePlan(0, 18, ((18, 1), (19, 0), (20, 2), (23, 3)), ring=1, keep_from=23)))
    check((18, 19, StatePlan(1, 18, (), 0, 19)), (19, 20, StatePlan(0, 19, (), 0, 20)))
    check((29, 32, StatePlan(3, 23, (), 1, 32)), (20, 21, StatePlan(2, 20, (), 0, 21)))


@pytest.mark.parametrize("dtype", KERNEL_DTYPES[::2])
def test_the_delta_rule_is_stable_on_a_repeated_token(dtype):
    rule = random_rule(delta=True)
    token = torch.cat([torch.randn(CHANNELS), torch.tensor([-9.0, -9, 9, 9])]).to(KERNEL_DEVICE, dtype)
    scanner(rule, token.repeat(32, 1))((0, 32, StatePlan(None, 0, (), 0, 32)))


def test_more_long_runs_than_programs(monkeypatch):
    monkeypatch.setattr(recurrence, "_LONG_RUNS_AT_ONCE", 1)
    rule = random_rule(delta=True)
    check = scanner(rule, torch.randn(7, CHANNELS + rule.layer.gates).to(KERNEL_DEVICE))
    check(*((0, end, StatePlan(None, 0, (), 0, end)) for end in (7, 2, 5)))
