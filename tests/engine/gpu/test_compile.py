"""Every kernel compiles for real GPUs, with the arguments that its launcher gives, and fits the card.

Each architecture gets a share of a kernel's variants. With ALL_VARIANTS=1 it gets all, which takes minutes.
"""

import os
import re
from dataclasses import replace
from functools import partial
from itertools import cycle, islice, product
from types import SimpleNamespace

import pytest
import torch

from benchmarks import instructions
from formwork.engine.cache.specs import RecurrentSpec
from formwork.engine.gpu.attention import TritonAttention
from formwork.engine.gpu.convolution import convolve
from formwork.engine.gpu.fused.activation import Activation
from formwork.engine.gpu.fused.attention import Attention, Rope
from formwork.engine.gpu.fused.body import PassInputs
from formwork.engine.gpu.fused.experts import group_choices
from formwork.engine.gpu.fused.norm import Norm, add_and_normalize, normalize_gated
from formwork.engine.gpu.fused.router import Router
from formwork.engine.gpu.layout import PassBuffers, Tiling
from formwork.engine.gpu.packed.matrix import Fp8Scales
from formwork.engine.gpu.packed.packing import pack_plain
from formwork.engine.gpu.packed.products import Grouping, dequantize, multiply, multiply_experts
from formwork.engine.gpu.recurrence import TritonRecurrence
from formwork.engine.models.fp8_cache import FP8_CACHE, slot_bytes
from formwork.engine.models.layers import (
    AttentionLayer,
    Convolution,
    RecurrentLayer,
    ScanRule,
    StatefulLayers,
)
from formwork.engine.models.recurrence import RecurrentCache
from formwork.engine.sampling.device import Settings
from formwork.engine.sampling.fused import choose_tokens
from tests.engine.devices import INTERPRETED

pytestmark = pytest.mark.skipif(INTERPRETED, reason="the interpreter replaces the compiler")

ARCHITECTURES = (80, 89, 90)
ALL_VARIANTS = bool(os.environ.get("ALL_VARIANTS"))
SHARED_MEMORY = {80: 99 << 10, 89: 99 << 10, 90: 227 << 10}
"""The shared memory that a program may have, by architecture. Cards of 8.6 run sm_80's tiles."""
LLAMA = AttentionLayer(0, 32, 8, 128, 128, scale=0.1, window=None, softcap=None, sinks=None)
empty = partial(torch.empty, dtype=torch.bfloat16)


def variants(*cases):
    """Takes the architectures in turn, until each has a case and each case one of them."""
    pairs = zip(cycle(ARCHITECTURES), islice(cycle(cases), max(len(cases), len(ARCHITECTURES))))
    pairs = product(ARCHITECTURES, cases) if ALL_VARIANTS else pairs
    return pytest.mark.parametrize(("architecture", "case"), [*pairs], ids=lambda value: str(value)[:60])


@pytest.fixture
def compiled(architecture):
    with instructions.compiling_for(architecture) as launches:
        yield launches


def assert_fit(launches, count, spilled_bytes=0):
    assert len(launches) == count
    for kernel, _ in launches:
        usage = instructions.read_binary(kernel, "cuobjdump", "-res-usage")
        stack, local = map(int, re.findall(r"(?:STACK|LOCAL):(\d+)", usage))
        assert stack + local <= spilled_bytes, f"{kernel.name} spills: {usage}"
        assert kernel.metadata.shared <= SHARED_MEMORY[kernel.metadata.target.arch], kernel.name


@variants((128256, torch.bfloat16, False), (50257, torch.float32, True), (128256, torch.bfloat16, True))
def test_the_sampler(compiled, case):
    vocab_size, dtype, masked_and_truncated = case
    bits = torch.empty(2, -(-vocab_size // 32), dtype=torch.int32) if masked_and_truncated else None
    logits, settings = torch.empty(2, vocab_size, dtype=dtype), torch.empty(2, len(Settings._fields))
    choose_tokens(logits, bits, settings, masked_and_truncated)
    assert_fit(compiled, 2 + masked_and_truncated)


ATTENTION = {
    "gemma4": replace(LLAMA, heads=8, kv_heads=1, key_dim=512),
    "gemma": replace(LLAMA, heads=8, kv_heads=4, key_dim=256, window=4096, softcap=50.0),
    "llama": LLAMA,
    "gpt-oss": replace(LLAMA, heads=64, key_dim=64, window=128, sinks=empty(64)),
}


@variants(*product(ATTENTION, [False]), *product(ATTENTION if ALL_VARIANTS else ["llama"], [True]))
def test_the_attention(compiled, case):
    layer, in_fp8 = ATTENTION[case[0]], case[1]
    layers = StatefulLayers([layer])
    buffers = PassBuffers(layers, torch.device("cpu"), 8, 8, Tiling(1, 1))
    key = empty(8, layer.kv_heads, layer.key_dim)
    cache = empty(1, slot_bytes(layer), dtype=FP8_CACHE) if in_fp8 else empty(1, 2 * key[0].numel())
    TritonAttention(layers, [cache], buffers)(layer, empty(8, layer.heads, layer.key_dim), key, key)
    assert_fit(compiled, 3)
    # A tile that prefetches has two buffers or more for its keys, and for its values.
    kernel, settings = compiled[1]
    buffers = re.findall(
        rf"local_alloc.*memdesc<[2-9]x{settings['KEYS']}x{layer.key_dim}x", kernel.asm["ttgir"]
    )
    assert len(buffers) >= (4 if settings["WIDE_STAGES"] == 5 else 2)


@variants(("clamped", True), ("gelu", False), ("silu", False), *[("squared_relu", True)] * ALL_VARIANTS)
def test_the_small_kernels(compiled, case):
    (activation, other), states, norm = case, empty(2, 4096), Norm(torch.empty(4096), 1e-6)
    add_and_normalize(states, states, norm, norm if other else None)
    normalize_gated(states.float(), states, norm, 1024 if other else 128, gate_first=other)
    Activation(activation).gated(states)
    bias = torch.empty(128) if other else None
    choices, _ = Router(lambda _: empty(2, 128), 8, True, other, bias, expert_scales=bias)(states)
    group_choices(choices, 128)
    convolution = Convolution(torch.empty(3, 4096), None)
    convolve({convolution: empty(1, 4096)}, torch.zeros(2, 3, dtype=torch.int32), convolution, states)
    rope, norms = Rope(SimpleNamespace(inv_freq=empty(64))), [Norm(torch.empty(128), 1e-6)] * 2
    attention = Attention(LLAMA, None, None, rope, norms, other, (0.1, 8192) if other else None)
    inputs = PassInputs(None, torch.arange(2), states, None, {None: (empty(2, 128), empty(2, 128))})
    attention._prepare(empty(2, (48 + 32 * other) * 128), inputs)
    assert_fit(compiled, 7)


PRODUCTS = [("fp8", 1), ("mxfp4", 32), ("q4_k", 128)]
"""The matrix products to compile, each as a format and a number of tokens."""
if ALL_VARIANTS:
    PRODUCTS = list(product([*instructions.FORMATS, "plain"], (1, 32, 64, 128)))


@variants(*PRODUCTS)
def test_the_packed_products(compiled, case):
    (name, tokens), states = case, empty(case[-1], 4096)
    matrix = (
        pack_plain(empty(256, 4096)) if name == "plain" else instructions.empty_matrix(name, states.dtype)
    )
    dequantize(matrix, states.dtype, torch.arange(2))
    multiply(states, matrix, empty(256))
    indexes = partial(torch.empty, dtype=torch.int32)
    grouping = Grouping(indexes(tokens), indexes(1, 3), max(16, tokens))
    multiply_experts(states, matrix, 2, empty(256), grouping, torch.empty(tokens))
    # The largest tiles keep a few addresses on the stack. The next test counts what the loop reads of them.
    assert_fit(compiled, 3, spilled_bytes=256 if tokens >= 64 else 0)


@variants(("awq", 64), ("nvfp4", 64), ("q4_k", 128))
def test_a_4_bit_weight_takes_at_most_4_instructions(architecture, case):
    launch = instructions.compile_product(case[0], architecture, case[1], torch.bfloat16, experts=False)
    assert 1 < instructions.per_weight(launch).total() <= instructions.MOST


@pytest.mark.parametrize(("architecture", "inputs", "height"), [(89, 28672, 1), (90, 12288, 128)])
def test_rounding_activations_to_fp8(compiled, inputs, height, monkeypatch):
    monkeypatch.setattr(torch, "_scaled_mm", lambda codes, *_, **__: codes)
    matrix = instructions.empty_matrix("fp8", torch.bfloat16, inputs=inputs)
    multiply(empty(100, inputs), replace(matrix, fp8_scales=Fp8Scales(torch.empty(2, 1), height)))
    assert_fit(compiled, 1)


@variants(("mamba2", 16), ("delta", 16), ("delta", 128), *[("mamba2", 128)] * ALL_VARIANTS)
def test_the_recurrences(compiled, case, architecture, request):
    if case == ("delta", 128) and architecture < 90:
        request.applymarker(pytest.mark.xfail(reason="spills up to 64 bytes", strict=True))
    delta, dim, heads = case[0] == "delta", case[1], torch.empty(16)
    convolution = Convolution(torch.empty(4, 32 * dim), None if delta else empty(32 * dim))
    layer, spec = RecurrentLayer(convolution, 16 * (1 + delta), 16, dim, dim), RecurrentSpec(1, 1, 48)
    rule = ScanRule(layer, delta, 8, (0, 8 * dim, 16 * dim), heads, heads, (0, 1), None if delta else heads)
    recurrence = TritonRecurrence({layer: RecurrentCache(layer, spec, torch.bfloat16, heads.device)}, spec)
    recurrence(rule, empty(2, 32 * dim + layer.gates))
    assert_fit(compiled, 3)
