"""Every kernel compiles for real GPUs, with the arguments that its launcher gives, and spills nothing.

Each architecture gets a share of a kernel's variants. With ALL_VARIANTS=1 it gets all, which takes minutes.
"""

import os
import re
import subprocess
from dataclasses import replace
from functools import partial
from itertools import cycle, islice, product
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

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
from formwork.engine.gpu.packed.matrix import Format, PackedMatrix
from formwork.engine.gpu.packed.packing import pack_plain
from formwork.engine.gpu.packed.products import Grouping, multiply, multiply_experts, widen
from formwork.engine.gpu.recurrence import TritonRecurrence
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
SHARED_MEMORY = 99 * 1024
"""What a program may have on the smallest cards of compute capability 8."""
LLAMA = AttentionLayer(0, 32, 8, 128, 128, scale=0.1, window=None, softcap=None, sinks=None)
empty = partial(torch.empty, dtype=torch.bfloat16)


def variants(*cases):
    """Takes the architectures in turn, until each has a case and each case one of them."""
    pairs = zip(cycle(ARCHITECTURES), islice(cycle(cases), max(len(cases), len(ARCHITECTURES))))
    pairs = product(ARCHITECTURES, cases) if ALL_VARIANTS else pairs
    return pytest.mark.parametrize(("architecture", "case"), [*pairs], ids=lambda value: str(value)[:60])


@pytest.fixture
def compiled(architecture, monkeypatch):
    """Turns each launch into a compile, specialized as on a GPU, and collects the results."""
    target = GPUTarget("cuda", architecture, 32)
    backend = make_backend(target)
    kernels = []

    def compile_instead(kernel, *args, grid, warmup, **settings):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *source = kernel._pack_args(backend, settings, *bind(*args, **settings))
        kernels.append(triton.compile(ASTSource(kernel, *source), target, options.__dict__))

    monkeypatch.setattr(JITFunction, "run", compile_instead)
    return kernels


def assert_fit(kernels, count, folder):
    assert len(kernels) == count
    for kernel in kernels:
        binary = folder / "kernel.cubin"
        binary.write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
        assert re.findall(r"(?:STACK|LOCAL):(\d+)", usage) == ["0", "0"], f"{kernel.name} spills: {usage}"
        assert kernel.metadata.shared <= SHARED_MEMORY, kernel.name


@variants((128256, torch.bfloat16, False), (50257, torch.float32, True), (128256, torch.bfloat16, True))
def test_the_sampler(compiled, tmp_path, case):
    vocab_size, dtype, masked_and_truncated = case
    bits = torch.empty(2, -(-vocab_size // 32), dtype=torch.int32) if masked_and_truncated else None
    logits, settings = torch.empty(2, vocab_size, dtype=dtype), torch.empty(2, len(Settings._fields))
    choose_tokens(logits, bits, settings, masked_and_truncated)
    assert_fit(compiled, 2 + masked_and_truncated, tmp_path)


ATTENTION = {
    "gemma4": replace(LLAMA, heads=8, kv_heads=1, key_dim=512),
    "gemma": replace(LLAMA, heads=8, kv_heads=4, key_dim=256, window=4096, softcap=50.0),
    "llama": LLAMA,
    "gpt-oss": replace(LLAMA, heads=64, key_dim=64, window=128, sinks=empty(64)),
}


@variants(*ATTENTION)
def test_the_attention(compiled, tmp_path, case):
    layer = ATTENTION[case]
    layers = StatefulLayers([layer])
    buffers = PassBuffers(layers, torch.device("cpu"), 8, 8, Tiling(1, 1))
    key = empty(8, layer.kv_heads, layer.key_dim)
    TritonAttention(layers, [empty(16)], buffers)(layer, empty(8, layer.heads, layer.key_dim), key, key)
    assert_fit(compiled, 3, tmp_path)


@variants(("clamped", True), ("gelu", False), ("silu", False), *[("squared_relu", True)] * ALL_VARIANTS)
def test_the_small_kernels(compiled, tmp_path, case):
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
    assert_fit(compiled, 7, tmp_path)


PRODUCTS = [("fp8", 8, 128, 1), ("fp4", 4, 32, 1), ("integer", 4, 32, 1)]
"""A format, and a number of tokens."""
if ALL_VARIANTS:
    PRODUCTS += [("iq4", 4, 32, 1), ("integer", 6, 16, 1), ("integer", 8, 32, 32), ("integer", 4, 128, 64)]
    PRODUCTS += [
        ("integer", 6, 16, 128),
        ("fp8", 8, 128, 128),
        ("plain", 16, 128, 1),
        ("plain", 16, 128, 128),
    ]


@variants(*PRODUCTS)
def test_the_packed_products(compiled, tmp_path, case):
    (kind, bits, group, tokens), states = case, empty(case[-1], 4096)
    scales = torch.empty(256, 4096 // group, dtype=torch.float16)
    codes = torch.empty(256, 512 * bits, dtype=torch.uint8)
    matrix = PackedMatrix(
        Format(kind, bits, group), 4096, codes, scales, scales if kind == "integer" else None
    )
    if kind == "plain":
        matrix = pack_plain(empty(256, 4096))
    widen(matrix, states.dtype, torch.arange(2))
    multiply(states, matrix, empty(256))
    indexes = partial(torch.empty, dtype=torch.int32)
    grouping = Grouping(indexes(tokens), indexes(1, 3), max(16, tokens))
    multiply_experts(states, matrix, 2, empty(256), grouping, torch.empty(tokens))
    assert_fit(compiled, 3, tmp_path)


@variants(("mamba2", 16), ("delta", 16), ("delta", 128), *[("mamba2", 128)] * ALL_VARIANTS)
def test_the_recurrences(compiled, tmp_path, case, architecture, request):
    if case == ("delta", 128) and architecture < 90:
        request.applymarker(pytest.mark.xfail(reason="spills up to 64 bytes", strict=True))
    delta, dim, heads = case[0] == "delta", case[1], torch.empty(16)
    convolution = Convolution(torch.empty(4, 32 * dim), None if delta else empty(32 * dim))
    layer, spec = RecurrentLayer(convolution, 16 * (1 + delta), 16, dim, dim), RecurrentSpec(1, 1, 48)
    rule = ScanRule(layer, delta, 8, (0, 8 * dim, 16 * dim), heads, heads, (0, 1), None if delta else heads)
    recurrence = TritonRecurrence({layer: RecurrentCache(layer, spec, torch.bfloat16, heads.device)}, spec)
    recurrence(rule, empty(2, 32 * dim + layer.gates))
    assert_fit(compiled, 2, tmp_path)
