"""Packed matrices and their kernels, against the weights that the checkpoint's readers give."""

import pytest
import torch
from gguf import GGMLQuantizationType as Kind
from gguf import quantize

from formwork.engine.errors import ModelRefused
from formwork.engine.gpu import support
from formwork.engine.gpu.build import load_model
from formwork.engine.gpu.packed import products
from formwork.engine.gpu.packed.loading import packed_model
from formwork.engine.gpu.packed.packing import pack
from formwork.engine.gpu.packed.products import dequantize, multiply
from formwork.engine.gpu.packed.weight import PackedWeight
from formwork.engine.options import EngineOptions
from formwork.engine.weights.checkpoint import open_checkpoint
from formwork.engine.weights.methods.method import StoredMatrix
from formwork.engine.weights.modules import whole_model
from formwork.engine.weights.quantized import FP4_LEVELS, ConcatenatedMatrix, Float8Matrix, GgmlMatrix
from tests.engine.cpu.test_packed import EXACT, INPUTS, dense, ggml_matrix, integer_matrix
from tests.engine.devices import INTERPRETED, KERNEL_DEVICE, KERNEL_DTYPES, NEEDS_KERNELS
from tests.engine.gpu.models import fused_runner
from tests.engine.models import tiny
from tests.engine.models.saved import save_tiny_model
from tests.engine.weights import test_methods
from tests.engine.weights.memory import MemoryCheckpoint

pytestmark = NEEDS_KERNELS

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def nvfp4_matrix():
    levels = torch.tensor(FP4_LEVELS)
    values = levels[torch.randint(16, (40, INPUTS))].to(torch.float8_e4m3fn)
    return Float8Matrix(values, torch.rand(40, INPUTS // 16), 16)


MATRICES = EXACT | {
    "nvfp4": nvfp4_matrix,
    "with and without zeros": lambda: ConcatenatedMatrix((integer_matrix(4, 64, 8), integer_matrix(4, 64))),
}
MOST_BITS = {"Q4_0": 4.5, "Q4_K": 5, "Q5_K": 7, "Q6_K": 7, "Q8_0": 8.5, "IQ4_XS": 4.5, "MXFP4": 4.5}
MOST_BITS |= {"awq": 4.25, "gptq": 4.5, "fp8": 8.25, "nvfp4": 5}


def error(found, expected):
    """Returns the relative error of the worst row."""
    return float(((found.cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


@pytest.mark.parametrize("name", MATRICES)
def test_a_quantized_matrix_keeps_its_values(name):
    source, rows = MATRICES[name](), torch.tensor([-1, 0, 7, 7])
    rows %= source.shape[0]
    found = dequantize(pack(source, KERNEL_DEVICE, torch.float32), torch.float32, rows.to(KERNEL_DEVICE))
    assert error(found, source.dequantize(rows)) < 1e-6


@pytest.mark.parametrize("name", MOST_BITS)
def test_it_stays_small(name):
    matrix = pack(MATRICES[name](), KERNEL_DEVICE, torch.bfloat16)
    assert 8 * matrix.nbytes / len(matrix) / INPUTS <= MOST_BITS[name]


@pytest.mark.parametrize("dtype", KERNEL_DTYPES[1:])
@pytest.mark.parametrize("name", MATRICES)
def test_dequantizing_in_pairs_rounds_only_the_factors_and_the_result(name, dtype):
    """Bit for bit what the float32 path makes of the same factors, and close to the checkpoint's values."""
    source = MATRICES[name]()
    matrix = pack(source, KERNEL_DEVICE, dtype)
    assert matrix.factors.dtype == dtype or (name, dtype) == ("MXFP4", torch.float16)  # A scale of 4.
    found = dequantize(matrix, dtype).cpu()
    assert torch.equal(found, dequantize(matrix, torch.float32).cpu().to(dtype))
    assert error(found, source.dequantize()) < torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", KERNEL_DTYPES[1:])
def test_every_fp8_code(dtype):
    codes = torch.arange(256, dtype=torch.uint8).expand(2, -1)
    values = codes.where(codes & 127 < 127, 0).view(torch.float8_e4m3fn)  # The other two are NaN.
    matrix = pack(Float8Matrix(values, torch.tensor([[1.0], [2.0**-10]]), 256), KERNEL_DEVICE, dtype)
    assert torch.equal(
        dequantize(matrix, dtype).cpu().float(), values.float() * torch.tensor([[1], [2**-10]])
    )


@pytest.mark.parametrize("factor", [1e-11, 50])
def test_scales_outside_the_range_of_float16_stay_float32(factor):
    source = nvfp4_matrix()
    source.scales[3] *= factor
    matrix = pack(source, KERNEL_DEVICE, torch.float16)
    assert error(dequantize(matrix, torch.float32), source.dequantize()) < 1e-6


@pytest.mark.parametrize("dtype", KERNEL_DTYPES[1:])
@pytest.mark.parametrize("name", ["Q6_K", "act-order", "MXFP4"] if INTERPRETED else MATRICES)
def test_products_whole_split_and_dequantized(name, dtype, monkeypatch):
    monkeypatch.setattr(products, "_LEAST_SPLIT_STEPS", 2)
    if INTERPRETED and dtype == torch.float16:  # The tiles of the older cards.
        monkeypatch.setattr(support, "capability", lambda _: (8, 0))
    source = MATRICES[name]()
    matrix, bias = pack(source, KERNEL_DEVICE, dtype), dense(1, source.shape[0])[0].to(dtype)
    # A second split product shows that the first has set the counters back.
    for tokens in (3, 70, 513) if INTERPRETED else (1, 3, 17, 64, 130, 513):
        states = (dense(tokens) / 8).to(dtype)
        wider = torch.zeros(tokens, len(matrix) + 8, dtype=dtype, device=KERNEL_DEVICE)
        multiply(states.to(KERNEL_DEVICE), matrix, bias.to(KERNEL_DEVICE), wider[:, :-8])
        assert error(wider[:, :-8], states.float() @ source.dequantize().T + bias) < TOLERANCES[dtype]
        assert not wider[:, -8:].any()


@pytest.mark.parametrize(("precision", "most"), [("int8", 0.007), ("fp8", 0.03), ("int4", 0.078)])
def test_rounding(precision, most):
    weights = dense(32, 200) * torch.logspace(-3, 1, 32)[:, None]
    weights[0, :32], weights[1, :128] = 0.001, 0
    found = dequantize(pack(weights, KERNEL_DEVICE, torch.float32, precision), torch.float32).cpu()
    assert ((found - weights).norm(dim=1) / weights.norm(dim=1)).mean() < most


def load(model, replaced=None, **options):
    options = EngineOptions(dtype="float32", **options)
    checkpoint = MemoryCheckpoint(model, replaced=replaced)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("formwork.engine.gpu.build.choose_dtype", lambda *_: torch.float32)
        return checkpoint, load_model(checkpoint, options, KERNEL_DEVICE)


def ggml_blocks(weight, kind):
    return GgmlMatrix(torch.from_numpy(quantize(weight.contiguous().numpy(), kind)), kind)


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_a_quantized_checkpoint_runs_packed_in_unfused_and_fused_layers(name):
    model = tiny.tiny_model(name, num_hidden_layers=1, intermediate_size=32, layer_types=["full_attention"])
    replaced = {}
    for key, weight in model.named_parameters():
        if key.endswith(("proj.weight", "embed_tokens.weight")):
            replaced[key] = ggml_blocks(weight, Kind.Q8_0 if "v_proj" in key else Kind.Q4_0)
        elif weight.ndim == 3:
            replaced[key] = [ggml_blocks(expert.T, Kind.MXFP4) for expert in weight]
    if name == "llama":
        replaced["lm_head.weight"] = replaced["model.embed_tokens.weight"]
    checkpoint, packed = load(model, replaced)
    assert all(isinstance(packed.get_parameter(key), PackedWeight) for key in replaced)
    tokens = tiny.random_tokens(2)
    expected = tiny.reference_logits(whole_model(checkpoint, model.device, model.dtype), tokens)
    assert error(packed(torch.tensor([tokens], device=KERNEL_DEVICE)).logits[0], expected) < 1e-4
    runner = fused_runner(packed)
    assert error(tiny.run_alone(runner, tokens), expected) < 1e-4
    assert name == "gpt_oss" or runner.info.description.endswith("4-bit weights")


def test_rounding_spares_the_gates_and_leaves_the_head_8_bits():
    _, model = load(tiny.tiny_model("qwen3_5_moe"), quantize="int4")
    bits = {
        key.removeprefix("model.layers.0."): weight.matrix.format.bits
        if isinstance(weight, PackedWeight)
        else None
        for key, weight in model.named_parameters()
    }
    assert bits["mlp.experts.down_proj"] == bits["mlp.shared_expert.gate_proj.weight"] == 4
    assert bits["lm_head.weight"] == bits["model.embed_tokens.weight"] == 8
    assert bits["linear_attn.in_proj_a.weight"] is bits["mlp.shared_expert_gate.weight"] is None


def test_a_format_without_a_kernel_is_dequantized_with_a_warning(caplog):
    model, key = (
        tiny.tiny_model("llama", num_hidden_layers=1, intermediate_size=INPUTS),
        "model.layers.0.mlp.down_proj.weight",
    )
    source = ggml_matrix(Kind.IQ3_S, 96)
    _, loaded = load(model, {key: source})
    assert torch.equal(loaded.get_parameter(key).cpu(), source.dequantize())
    assert f"such as {key}, are dequantized" in caplog.text


def test_kernels_that_go_wrong_on_a_card_are_refused(monkeypatch):
    monkeypatch.setattr("formwork.engine.gpu.packed.loading.multiply", lambda *inputs: -multiply(*inputs))
    with pytest.raises(ModelRefused, match="give wrong results"):
        load(tiny.tiny_model("llama"), quantize="fp8")


@pytest.mark.parametrize("case", test_methods.CASES)
def test_stored_tensors_are_unpacked_on_the_device(case, tmp_path, monkeypatch):
    sizes = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 128}
    model, _ = save_tiny_model("mistral", tmp_path, **sizes)
    expected = test_methods.save_quantized(model, tmp_path, *test_methods.CASES[case][:2])
    devices, decode = set(), StoredMatrix._decode

    def watch(stored, parts):
        devices.update(part.device for part in parts.values())
        return decode(stored, parts)

    monkeypatch.setattr(StoredMatrix, "_decode", watch)
    monkeypatch.setattr("formwork.engine.gpu.packed.loading._PROBE_TOKENS", ())
    loaded = packed_model(
        open_checkpoint(EngineOptions(model=str(tmp_path))), KERNEL_DEVICE, torch.float32, None
    )
    assert devices == {KERNEL_DEVICE}
    key = "model.layers.0.mlp.down_proj.weight"
    assert (
        error(dequantize(loaded.get_parameter(key).matrix, torch.float32), expected.get_parameter(key)) < 1e-3
    )
