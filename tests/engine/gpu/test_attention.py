"""The attention kernels against dense attention in float64."""

import random
from dataclasses import replace

import pytest
import torch

from formwork.engine.gpu import support
from formwork.engine.gpu.attention import BLOCK_SIZE, TritonAttention, tile_tokens
from formwork.engine.gpu.layout import PassBuffers, Tiling
from formwork.engine.models import fp8_cache
from formwork.engine.models.attention import TorchAttention
from formwork.engine.models.batch import pack
from formwork.engine.models.layers import AttentionLayer, StatefulLayers
from formwork.engine.protocols import Segment
from tests.engine.devices import INTERPRETED, KERNEL_DEVICE, KERNEL_DTYPES, NEEDS_KERNELS

pytestmark = NEEDS_KERNELS

LAYER = AttentionLayer(0, 6, 2, 32, 32, scale=0.2, window=None, softcap=None, sinks=None)
TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}


def dense(layer, query, keys, values):
    """Computes dense attention as the reference. The queries are those of the last positions."""
    query = query.double().transpose(0, 1)
    keys, values = (
        states.double().repeat_interleave(layer.heads // layer.kv_heads, 1).transpose(0, 1)
        for states in (keys, values)
    )
    scores = query @ keys.mT * layer.scale
    if layer.softcap:
        scores = layer.softcap * torch.tanh(scores / layer.softcap)
    positions = torch.arange(keys.shape[1])
    distances = positions[-query.shape[1] :, None] - positions
    visible = (distances >= 0) & (distances < (layer.window or len(positions)))
    scores = scores.masked_fill(~visible, -torch.inf)
    if layer.sinks is not None:
        scores = torch.cat([scores, layer.sinks.cpu()[:, None, None].expand(*scores.shape[:2], 1)], -1)
    return (scores.softmax(-1)[..., : len(positions)] @ values).transpose(0, 1)


def in_fp8(states):
    scales = states.float().abs().amax(-1, keepdim=True) / 448
    return (states / scales).to(torch.float8_e4m3fn).double() * scales


def check(layer, spans, dtype=torch.float32, padding=0, full_load=4, fp8=False):
    """Checks the attention kernels on spans of (cached tokens, new tokens). Returns the tile count."""
    torch.manual_seed(0)
    needs = [-(-sum(span) // BLOCK_SIZE) for span in spans]
    free = random.Random(0).sample(range(sum(needs)), sum(needs))
    before = torch.full((sum(needs) * BLOCK_SIZE, 2, layer.kv_heads, layer.key_dim), torch.nan, dtype=dtype)
    after = before.clone()
    segments, queries, states, expected = [], [], [], []
    for (cached, new), need in zip(spans, needs, strict=True):
        blocks = [free.pop() for _ in range(need)]
        slots = [blocks[p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE for p in range(cached + new)]
        after[slots] = both = torch.randn(len(slots), *before.shape[1:]).to(dtype)
        before[slots[:cached]] = both[:cached]
        segments.append(
            Segment(
                [0] * new,
                cached,
                blocks[::-1] if layer.window else blocks,
                [],
                (blocks,) * bool(layer.window),
            )
        )
        queries.append(torch.randn(new, layer.heads, layer.key_dim).to(dtype))
        states.append(both[cached:])
        expected.append(dense(layer, queries[-1], *(in_fp8(both) if fp8 else both).unbind(1)))
    query, new_states, expected = (
        torch.cat([*parts, torch.full((padding, *parts[0].shape[1:]), fill, dtype=parts[0].dtype)])
        for parts, fill in [(queries, torch.nan), (states, 7), (expected, 0)]
    )

    layers, tiling = StatefulLayers([layer]), Tiling(tile_tokens([layer]), full_load)
    buffers = PassBuffers(layers, KERNEL_DEVICE, len(query), len(spans) * max(needs), tiling)
    buffers.load(pack(segments, BLOCK_SIZE))
    if fp8:
        before, after = (fp8_cache.encode(layer, *each.unbind(1)) for each in (before, after))
    cache = before.to(KERNEL_DEVICE)
    attention = TritonAttention(layers, [cache], buffers)
    # Heads outermost, as transformers' layers can leave them.
    query = query.transpose(0, 1).contiguous().to(KERNEL_DEVICE).transpose(0, 1)
    output = attention(layer, query, *new_states.to(KERNEL_DEVICE).unbind(1))

    if fp8 and not INTERPRETED:  # A card's division is not exact, which moves a few codes by one.
        assert (cache.cpu() != after).float().mean() < 0.02
    else:
        torch.testing.assert_close(cache.cpu(), after, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(output.cpu().double(), expected, rtol=0, atol=TOLERANCES[dtype])
    return int(buffers.header[0])


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_a_ragged_batch_with_padding(dtype):
    check(LAYER, [(0, 1), (70, 1), (5, 4), (0, 23), (140, 3)], dtype, padding=3)


def test_page_boundaries():
    check(LAYER, [(15, 1), (16, 1), (14, 4), (0, 16), (63, 2), (64, 1)])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"),
    [(3, 3, 8), (9, 3, 64), (7, 1, 80), (8, 2, 128), (2, 1, 256), (8, 1, 512), (64, 1, 16)],
)
def test_head_shapes(heads, kv_heads, dim):
    layer = replace(LAYER, heads=heads, kv_heads=kv_heads, key_dim=dim, value_dim=dim, scale=dim**-0.5)
    check(layer, [(66, 1), (3, 3 if heads == 64 else 10)], torch.float16)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_a_long_context_is_split_and_merged(dtype):
    assert check(LAYER, [(600, 2)], dtype, full_load=8) == 5


def test_a_tile_across_the_edge_of_a_split():
    assert check(LAYER, [(125, 6), (254, 4), (127, 1)], full_load=16) == 6


@pytest.mark.parametrize("window", [1, 16, 150])
def test_a_sliding_window_within_and_across_splits(window):
    check(replace(LAYER, window=window), [(0, 20), (380, 8)], full_load=8)


def test_soft_capping():
    check(replace(LAYER, softcap=1.5, scale=1.0), [(130, 3), (0, 5)])


def test_sinks():
    layer = replace(LAYER, sinks=torch.linspace(-2, 6, 6, device=KERNEL_DEVICE))
    assert check(layer, [(130, 1), (0, 2)], padding=1) == 3  # With splits, and without.


def test_more_tiles_than_programs():
    assert check(LAYER, [(9, 1)] * 5, full_load=1) == 5


@pytest.mark.parametrize(
    ("dtype", "converts"), [(torch.float16, False), (KERNEL_DTYPES[-1], True)], ids=["sm_80", "later"]
)
def test_a_cache_in_fp8(dtype, converts, monkeypatch):
    if not converts:
        monkeypatch.setattr(support, "has_fp8", lambda _: False)
    assert check(replace(LAYER, key_dim=24, value_dim=24), [(140, 2), (0, 9)], dtype, 1, fp8=True) == 3


def test_fp8_rounds_as_torch_does_and_keeps_values_of_any_size():
    """Each FP8 number and each midpoint between two, and the same far above and below FP8's range."""
    numbers = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    row = torch.cat([numbers, -(numbers[1:] + numbers[:-1]) / 2, torch.tensor([1e-4, 0.001, 17.01])])
    states = torch.stack([row, row * 2.0**-30, row * 2.0**20, row * 0])[:, None]
    layer = replace(LAYER, heads=1, kv_heads=1, key_dim=256, value_dim=256)
    layers, batch = StatefulLayers([layer]), pack([Segment([0] * 4, 0, [0], [])], BLOCK_SIZE)
    buffers = PassBuffers(layers, KERNEL_DEVICE, 4, 1, Tiling(1, 1))
    buffers.load(batch)
    cache = torch.zeros(4, fp8_cache.slot_bytes(layer), dtype=torch.uint8, device=KERNEL_DEVICE)
    TritonAttention(layers, [cache], buffers).store(layer, *[states.to(KERNEL_DEVICE)] * 2)
    expected = torch.cat([in_fp8(states[:3]).float(), states[3:]])
    for found in fp8_cache.decode(layer, cache.cpu(), torch.float32):
        assert torch.equal(found, expected)


def test_attention_in_torch_reads_and_writes_fp8_too():
    """It takes the passes in which an image's tokens see each other."""
    torch.manual_seed(0)
    query, both = torch.randn(9, 6, 32), torch.randn(9, 2, 2, 32)
    cache = torch.zeros(BLOCK_SIZE, fp8_cache.slot_bytes(LAYER), dtype=torch.uint8, device=KERNEL_DEVICE)
    attend = TorchAttention(
        StatefulLayers([LAYER]), [cache], pack([Segment([0] * 9, 0, [0], [])], BLOCK_SIZE)
    )
    found = attend(LAYER, query.to(KERNEL_DEVICE), *both.to(KERNEL_DEVICE).unbind(1)).cpu().double()
    torch.testing.assert_close(found, dense(LAYER, query, *in_fp8(both).unbind(1)), rtol=0, atol=1e-5)
