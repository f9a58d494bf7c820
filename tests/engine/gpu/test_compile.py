"""Every kernel compiles for real GPUs, with the arguments that its launcher gives, and spills nothing."""

import re
import subprocess
from dataclasses import replace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from formwork.engine.gpu.attention import TritonAttention
from formwork.engine.gpu.layout import PassBuffers, Tiling
from formwork.engine.models.layers import AttentionLayer, StatefulLayers
from formwork.engine.sampling.device import Settings
from formwork.engine.sampling.fused import choose_tokens
from tests.engine.devices import INTERPRETED

pytestmark = pytest.mark.skipif(INTERPRETED, reason="the interpreter replaces the compiler")

SHARED_MEMORY = 99 * 1024
"""What a program may have on the smallest cards of compute capability 8."""
LLAMA = AttentionLayer(0, 32, 8, 128, 128, scale=0.1, window=None, softcap=None, sinks=None)


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def compiled(request, monkeypatch):
    """Turns each launch into a compile, specialized as on a GPU, and collects the results."""
    target = GPUTarget("cuda", request.param, 32)
    backend = make_backend(target)
    kernels = []

    def compile_instead(kernel, *args, grid, warmup, **settings):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *source = kernel._pack_args(backend, settings, *bind(*args, **settings))
        kernels.append(triton.compile(ASTSource(kernel, *source), target, options.__dict__))

    monkeypatch.setattr(JITFunction, "run", compile_instead)
    return kernels


def assert_fits(kernel, folder):
    binary = folder / "kernel.cubin"
    binary.write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
    assert re.findall(r"(?:STACK|LOCAL):(\d+)", usage) == ["0", "0"], f"{kernel.name} spills: {usage}"
    assert kernel.metadata.shared <= SHARED_MEMORY, kernel.name


@pytest.mark.parametrize(
    ("vocab_size", "dtype", "constrained", "truncates"),
    [
        (128256, torch.bfloat16, False, False),
        (128256, torch.bfloat16, True, True),
        (50257, torch.float32, True, True),
    ],
)
def test_the_sampler(compiled, tmp_path, vocab_size, dtype, constrained, truncates):
    bits = torch.empty(2, -(-vocab_size // 32), dtype=torch.int32) if constrained else None
    choose_tokens(
        torch.empty(2, vocab_size, dtype=dtype), bits, torch.empty(2, len(Settings._fields)), truncates
    )
    assert len(compiled) == 2 + truncates
    for kernel in compiled:
        assert_fits(kernel, tmp_path)


@pytest.mark.parametrize(
    ("layer", "dtype"),
    [
        (LLAMA, torch.bfloat16),
        (replace(LLAMA, heads=9, kv_heads=3, key_dim=64), torch.float16),
        (replace(LLAMA, heads=8, kv_heads=4, key_dim=256, window=4096, softcap=50.0), torch.bfloat16),
        (replace(LLAMA, heads=8, kv_heads=1, key_dim=512), torch.bfloat16),
    ],
    ids=["llama", "smollm", "gemma", "gemma4"],
)
def test_the_attention(compiled, tmp_path, layer, dtype):
    layers = StatefulLayers([layer])
    buffers = PassBuffers(layers, torch.device("cpu"), 8, 8, Tiling(1, 1))
    attention = TritonAttention(layers, [torch.empty(16, dtype=dtype)], buffers)
    key = torch.empty(8, layer.kv_heads, layer.key_dim, dtype=dtype)
    attention(layer, torch.empty(8, layer.heads, layer.key_dim, dtype=dtype), key, key)
    assert len(compiled) == 3
    for kernel in compiled:
        assert_fits(kernel, tmp_path)
