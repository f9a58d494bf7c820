"""Whole passes on the NEON kernels under qemu-user, against this machine's. See emulator.py."""

import platform
import shutil
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from unittest.mock import patch

import pytest
import torch

from formwork.engine.cpu import library, modules
from formwork.engine.cpu.build import build_fused_runner
from formwork.engine.cpu.compiler import CPU_FLAGS
from formwork.engine.cpu.packed.packer import Packer
from formwork.engine.cpu.threads import load_threaded
from formwork.engine.options import EngineOptions
from tests.engine.cpu.emulator import CROSS_GCC, PROGRAMS, EmulatedLibrary, Target, cross_compile
from tests.engine.cpu.runners import fused_runner, shared_model
from tests.engine.cpu.test_adapters import write_adapter
from tests.engine.cpu.test_packed import EXACT, INPUTS
from tests.engine.models.caches import Caches
from tests.engine.models.tiny import random_tokens, run, tiny_model
from tests.engine.weights.memory import MemoryCheckpoint

MISSING = [name for name in PROGRAMS if not shutil.which(name)]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the results to compare with are x86's"),
    pytest.mark.skipif(bool(MISSING), reason=f"needs {', '.join(MISSING)}: see .ci/run"),
]

# Apple's `char` is signed, and that of Linux on Arm is not.
TARGETS = {
    "clang with dot products": Target(
        "clang --target=aarch64-linux-gnu -fsigned-char", CPU_FLAGS["arm64"], "max"
    ),
    "gcc without": Target(CROSS_GCC, "-mcpu=cortex-a72", "cortex-a72"),
}
# Between them they have every kind of sublayer, routing and activation.
FAMILIES = ("gemma4", "gpt_oss", "lfm2", "qwen3_5_moe", "nemotron_h")
NARROW = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
PASS_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 15)
TOLERANCES = {"float32": 1e-5, "16-bit": 1e-3, "int8": 0.03, "int4": 0.03}
"""Sums are in another order, so inputs round otherwise. Without VNNI, x86 rounds those of int8 to 16 bits."""


@pytest.fixture(scope="module", params=TARGETS)
def on_arm(request, tmp_path_factory):
    """A context in which the kernels that get loaded are the emulated ones."""
    target, libraries = TARGETS[request.param], {}

    def load(sources, flags, dlopen):
        if (key := (*sources, *flags)) not in libraries:
            path, native = cross_compile(target, sources, flags), load_threaded(sources, flags, dlopen)
            folder = tmp_path_factory.mktemp("arm")
            libraries[key] = EmulatedLibrary(target, path, dlopen.__self__, native, folder)
            stack.callback(libraries[key].close)
        return libraries[key]

    @contextmanager
    def emulated():
        with (
            patch.object(library, "load_threaded", load),
            patch.object(modules, "load_threaded", load),
            patch.object(modules, "_kernels", modules._kernels.__wrapped__),
        ):
            assert library.load_kernels().lanes == 4
            yield

    with ExitStack() as stack:
        yield emulated


def logits_of(runner, pass_rows, **fields):
    sequence = Caches(runner).sequence(random_tokens(sum(pass_rows)), **fields)
    return torch.cat([run(runner, sequence.next(rows)) for rows in pass_rows])


def row_errors(found, expected):
    return (found - expected).norm(dim=-1) / expected.norm(dim=-1)


def check(on_arm, build, precision, pass_rows=PASS_ROWS, **fields):
    expected = logits_of(build(), pass_rows, **fields)
    with on_arm():
        runner = build()
    found = logits_of(runner, pass_rows, **fields)
    assert row_errors(found, expected).max() < TOLERANCES[precision]
    assert torch.equal(logits_of(runner, [sum(pass_rows)], **fields), found)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_kind_of_layer(on_arm, name):
    check(on_arm, lambda: fused_runner(shared_model(name)), "16-bit", (9, 1, 3))


@cache
def narrow_model(intermediate_size=64):
    return tiny_model("llama3", intermediate_size=intermediate_size, max_position_embeddings=512, **NARROW)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_each_precision(on_arm, precision):
    options = {"quantize": "int4"} if precision == "int4" else {"precision": precision}
    check(on_arm, lambda: fused_runner(narrow_model(), **options), precision)


def test_a_history_longer_than_attention_takes_at_once(on_arm):
    check(on_arm, lambda: fused_runner(narrow_model(), step_tokens=300), "16-bit", (255, 1, 14))


def test_an_adapter(on_arm, tmp_path):
    write_adapter(tmp_path / "a", narrow_model(), rank=3)
    check(on_arm, lambda: fused_runner(narrow_model(), lora=[f"a={tmp_path}/a"]), "16-bit", adapter=0)


@cache
def one_matrix_of_each_format():
    kernels, matrices = library.load_kernels(), {}
    packer, names = Packer(library.ffi, kernels, "16-bit", None), library.ffi.typeof("Format").elements
    for make in EXACT.values():
        weight = make()[:32]
        matrix = packer.pack("w", weight)
        matrices.setdefault((names[matrix.format], type(weight)), weight)
    assert {name for name, _ in matrices} | {"INT16", "FLOAT32"} == set(names.values())
    return matrices


def test_each_quantized_format(on_arm, subtests):
    """The matrix's weights are so large that its product is nearly all of the residual."""
    for (name, kind), weight in one_matrix_of_each_format().items():
        replaced = {"model.layers.0.mlp.down_proj.weight": weight}
        checkpoint = MemoryCheckpoint(narrow_model(INPUTS), replaced=replaced)
        build = partial(build_fused_runner, checkpoint, [], EngineOptions(kv_cache_tokens=512, max_running=4))
        with subtests.test(f"{name} from a {kind.__name__}"):
            check(on_arm, build, "int8")


def test_the_modules_of_a_vision_tower(on_arm):
    states = torch.randn(3, 21, 2, 40, generator=torch.Generator().manual_seed(0))

    def outputs():
        layer = modules.PackedLinear(modules.new_packer("16-bit"), states[0, :, 0], states[0, :, 1, 0], True)
        return layer(modules.attend_all(*states, scale=0.2))

    expected = outputs()
    with on_arm():
        assert row_errors(outputs(), expected).max() < TOLERANCES["16-bit"]
