"""Quantized files that today's producers don't write, and damaged ones. tests/producers has the others.

Each writer here also says what its tensors mean. The GPU's tests, which need no network, use them too.
"""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from formwork.engine.errors import ModelRefused
from formwork.engine.weights.modules import streamed_model, whole_model
from formwork.engine.weights.quantized import (
    ConcatenatedMatrix,
    Float8Matrix,
    GgmlMatrix,
    IntegerMatrix,
    PermutedMatrix,
    dequantize,
)
from tests.engine.weights.models import EXPERTS, QWEN_EXPERTS, language_model, logits, opened

DOWN = "model.layers.0.mlp.down_proj"
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])


def words(values, bits):
    """Each row as one little-endian number, cut into 32-bit words."""
    count = -(-values.shape[1] * bits // 32)
    rows = (sum(value << place * bits for place, value in enumerate(row)) for row in values.tolist())
    data = bytearray(b"".join(row.to_bytes(4 * count, "little") for row in rows))
    return torch.frombuffer(data, dtype=torch.int32).view(-1, count)


def integers(shape, bits, size, shuffled=False):
    groups = (torch.randperm(shape[1]) if shuffled else torch.arange(shape[1])) // size
    values, grid = torch.randint(2**bits, shape), (shape[0], int(groups.max()) + 1)
    zeros = torch.randint(2**bits, grid)
    scales = (torch.rand(grid) / 2 ** (bits + 1)).half()
    return values, scales, zeros, groups.int(), (values - zeros[:, groups]) * scales[:, groups].float()


def gptq(bits, shuffled=False, offset=1):
    def write(shape):
        values, scales, zeros, groups, weight = integers(shape, bits, 64 if bits == 8 else 32, shuffled)
        zeros = words((zeros.T - offset) % 2**bits, bits)
        return weight, {
            "qweight": words(values, bits).T,
            "qzeros": zeros,
            "scales": scales.T,
            "g_idx": groups,
        }

    return write


def packed_in_activation_order(shape):
    values, scales, zeros, groups, weight = integers(shape, 4, 32, shuffled=True)
    return weight, {
        "weight_packed": words(values, 4),
        "weight_scale": scales,
        "weight_shape": torch.tensor(shape),
        "weight_zero_point": words(zeros.T, 4).T,
        "weight_g_idx": groups,
    }


def fp8(block, key="weight_scale"):
    def write(shape):
        rows, columns = (torch.arange(size) // span for size, span in zip(shape, block, strict=True))
        values, scales = (
            torch.randn(shape).to(torch.float8_e4m3fn),
            torch.rand(rows[-1] + 1, columns[-1] + 1) / 5,
        )
        stored = scales.squeeze() if scales.numel() == 1 else scales
        return values.float() * scales[rows][:, columns], {
            "weight": values,
            key: stored,
            "input_scale": torch.ones(1),
        }

    return write


def fp4(size):
    def write(shape):
        codes, grid = torch.randint(16, shape), (shape[0], shape[1] // size)
        tensors = {"weight_packed": words(codes, 4).view(torch.uint8)}
        if size == 32:
            tensors["weight_scale"] = torch.randint(120, 124, grid, dtype=torch.uint8)
            scales = 2.0 ** (tensors["weight_scale"].float() - 127)
        else:
            tensors["weight_scale"] = torch.rand(grid).to(torch.float8_e4m3fn)
            tensors["weight_global_scale"] = torch.tensor([9.0])
            scales = tensors["weight_scale"].float() / 9
        return FP4[codes] * scales.repeat_interleave(size, 1), tensors

    return write


def compressed(layout, **weights):
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"0": {"weights": weights}},
    }


GPTQ = {"quant_method": "gptq", "group_size": 32}
W4 = compressed("pack-quantized", num_bits=4, group_size=32)
CASES = {
    "gptq act-order": (gptq(4, shuffled=True), GPTQ, PermutedMatrix),
    "gptq v2, short group": (
        gptq(8, offset=0),
        GPTQ | {"checkpoint_format": "gptq_v2", "group_size": 64},
        IntegerMatrix,
    ),
    "w4a16 act-order": (packed_in_activation_order, W4, PermutedMatrix),
    "fp8 tensor": (fp8((999, 999)), {"quant_method": "fp8"}, Float8Matrix),
    "fp8 short blocks": (
        fp8((48, 64), "weight_scale_inv"),
        {"quant_method": "fp8", "weight_block_size": [48, 64]},
        Float8Matrix,
    ),
    "mxfp4": (fp4(32), compressed("mxfp4-pack-quantized", num_bits=4, group_size=32), GgmlMatrix),
    "nvfp4": (fp4(16), compressed("nvfp4-pack-quantized", num_bits=4, group_size=16), Float8Matrix),
}


def rewrite(folder, tensors=None, quantization=None):
    if tensors:
        save_file(
            {name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors"
        )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def save_quantized(model, folder, write, quantization):
    """Returns transformers' model with the weights that the quantized tensors stand for."""
    torch.manual_seed(0)
    model.save_pretrained(folder)
    plain = load_file(folder / "model.safetensors")
    stored = dict(plain)
    for name in [name for name in plain if name.endswith("_proj.weight")]:
        plain[name], parts = write(tuple(stored.pop(name).shape))
        stored |= {name.replace("weight", part): tensor for part, tensor in parts.items()}
    expected = type(model).from_pretrained(None, config=model.config, state_dict=plain)
    rewrite(folder, stored, quantization)
    return expected


@pytest.mark.parametrize("case", CASES)
def test_matrices_stay_quantized_and_have_their_exact_values(case, tmp_path):
    write, quantization, kind = CASES[case]
    expected = save_quantized(language_model("llama", num_hidden_layers=1), tmp_path, write, quantization)
    checkpoint = opened(tmp_path)
    for name, weight in whole_model(checkpoint, torch.device("cpu"), torch.float32).state_dict().items():
        assert torch.equal(weight, expected.state_dict()[name]), name
    matrix, rows = checkpoint.matrix(f"{DOWN}.weight"), torch.tensor([9, 2, 60])
    assert type(matrix) is type(matrix[rows]) is kind
    assert torch.equal(dequantize(matrix[rows]), expected.get_submodule(DOWN).weight[rows])


def test_experts_that_are_stored_apart_stay_quantized(tmp_path):
    model = language_model("qwen3_moe", num_hidden_layers=1, **QWEN_EXPERTS)
    expected = save_quantized(model, tmp_path, *CASES["gptq act-order"][:2])
    gate_up = opened(tmp_path).matrix("model.layers.0.mlp.experts.gate_up_proj", 3)
    assert (type(gate_up), type(gate_up[96:])) == (ConcatenatedMatrix, PermutedMatrix)
    rows = torch.tensor([100, 3, 4, 191])
    assert torch.equal(gate_up.dequantize(rows), expected.model.layers[0].mlp.experts.gate_up_proj[3, rows])
    assert_close(logits(streamed_model(opened(tmp_path))), logits(expected), atol=1e-4, rtol=0)


def test_gpt_oss_as_released(tmp_path):
    torch.manual_seed(0)
    model = language_model("gpt_oss", **EXPERTS)
    model.save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    rewrite(tmp_path, stored, {"quant_method": "mxfp4"})
    checkpoint = opened(tmp_path)
    assert type(checkpoint.matrix(name, 1)) is GgmlMatrix
    assert torch.equal(checkpoint.tensor(name), model.get_parameter(name))
    assert_close(logits(streamed_model(checkpoint)), logits(model), atol=1e-4, rtol=0)


def test_experts_that_are_stored_stacked_in_fp8(tmp_path):
    language_model("qwen3_moe", **QWEN_EXPERTS).save_pretrained(tmp_path, save_original_format=False)
    stored, name = load_file(tmp_path / "model.safetensors"), "model.layers.1.mlp.experts.down_proj"
    values, scales = stored[name].to(torch.float8_e4m3fn), torch.rand(4, 1, 1)
    rewrite(tmp_path, stored | {name: values, f"{name}_scale_inv": scales}, {"quant_method": "fp8"})
    assert torch.equal(opened(tmp_path).matrix(name, 2).dequantize(), values[2].float() * scales[2])


@pytest.mark.parametrize(
    ("quantization", "reason"),
    [
        ({"quant_method": "bitsandbytes"}, "quantized with bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "unnamed method"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv layout"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin layout"),
        (GPTQ | {"rotation": "hadamard"}, "sets rotation, whose effect is not known"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "ModelOpt's W4A8_AWQ"),
        (W4 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (W4 | {"transform_config": {"config_groups": {"v": {"apply": [{"location": "input"}]}}}}, "rotates"),
    ],
)
def test_other_kinds_are_refused_from_the_config_alone(quantization, reason, tmp_path):
    language_model("llama").config.save_pretrained(tmp_path)
    rewrite(tmp_path, quantization=quantization)
    with pytest.raises(ModelRefused, match=reason):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("case", "part", "kept", "reason"),
    [
        ("gptq act-order", "qzeros", None, "down_proj.weight lacks its zeros"),
        ("gptq act-order", "qweight", None, "down_proj.scales scales no quantized matrix"),
        ("gptq act-order", "qzeros", slice(1), "down_proj.weight don't fit together"),
        ("fp8 tensor", "weight_scale", None, "down_proj.weight is torch.float8_e4m3fn, and no scales"),
    ],
)
def test_a_matrix_with_a_missing_or_wrong_part_is_named(case, part, kept, reason, tmp_path):
    write, quantization, _ = CASES[case]
    save_quantized(language_model("llama", num_hidden_layers=1), tmp_path, write, quantization)
    stored = load_file(tmp_path / "model.safetensors")
    tensor = stored.pop(f"{DOWN}.{part}")
    rewrite(tmp_path, stored | ({f"{DOWN}.{part}": tensor[kept]} if kept else {}), quantization)
    with pytest.raises(ModelRefused, match=reason):
        opened(tmp_path).matrix(f"{DOWN}.weight")
