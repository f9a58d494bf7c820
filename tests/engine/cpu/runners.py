"""Fused runners for the tiny models."""

from functools import cache

from formwork.engine.cpu.build import build_fused_runner
from formwork.engine.options import EngineOptions
from formwork.engine.weights.lora import load_adapters
from tests.engine.models.tiny import tiny_model
from tests.engine.weights.memory import MemoryCheckpoint

PRECISIONS = {"float32": {"dtype": "float32"}, "16-bit": {}, "int8": {"quantize": "int8"}}
CONTEXT = 1024


def fused_runner(model, precision="16-bit", **options):
    options = {"kv_cache_tokens": 2048, "max_running": 4, **PRECISIONS[precision], **options}
    checkpoint, options = MemoryCheckpoint(model), EngineOptions(**options)
    return build_fused_runner(checkpoint, load_adapters(options, checkpoint), options)


@cache
def shared_model(name):
    return tiny_model(name, max_position_embeddings=CONTEXT)


@cache
def shared_runner(name, precision="16-bit"):
    return fused_runner(shared_model(name), precision)


def relative_error(logits, expected):
    return (logits - expected).norm() / expected.norm()
