"""Packed matrices and their products, against each weight's exact value."""

import os

import gguf
import numpy as np
import pytest
import torch

from formwork.engine.cpu.library import ffi, load_kernels
from formwork.engine.cpu.packed.packer import Packer
from formwork.engine.weights import ggml
from formwork.engine.weights.quantized import (
    FP4_LEVELS,
    Float8Matrix,
    GgmlMatrix,
    IntegerMatrix,
    PermutedMatrix,
    dequantize,
)

OUTPUTS, INPUTS = 37, 768
Kind = gguf.GGMLQuantizationType


@pytest.fixture(scope="module")
def kernels():
    return load_kernels()


def ggml_matrix(kind, outputs=OUTPUTS):
    """Makes a ggml matrix of random blocks, without those whose scales are of no use."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    count = outputs * INPUTS // weights
    blocks = np.random.default_rng(0).integers(0, 256, (60 * count, size), np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, kind)).max(1)
    chosen = blocks[(peaks > 0.1) & (peaks < 20)][:count]
    return GgmlMatrix(torch.from_numpy(chosen).view(outputs, -1), kind)


def integer_matrix(bits, group_size, zero=None, dtype=torch.float16):
    torch.manual_seed(0)
    groups = (OUTPUTS, -(-INPUTS // group_size))
    zeros = torch.randint(2**bits, groups) if zero is None else torch.full(groups, zero)
    values = torch.randint(2**bits, (OUTPUTS, INPUTS), dtype=torch.uint8)
    return IntegerMatrix(
        values, (torch.rand(groups) + 0.5).to(dtype).float(), zeros.short(), group_size, bits
    )


def float8_matrix():
    values = (dense() * torch.logspace(-3, 1.5, INPUTS)).to(torch.float8_e4m3fn)
    return Float8Matrix(values, torch.rand(OUTPUTS, INPUTS // 128) + 0.5, 128)


def nvfp4_matrix():
    torch.manual_seed(0)
    values = torch.tensor(FP4_LEVELS)[torch.randint(16, (OUTPUTS, INPUTS))].to(torch.float8_e4m3fn)
    return Float8Matrix(values, torch.rand(OUTPUTS, INPUTS // 16) + 0.5, 16)


def dense(rows=OUTPUTS, inputs=INPUTS):
    return torch.randn(rows, inputs, generator=torch.Generator().manual_seed(rows))


EXACT = {
    **{kind.name: lambda kind=kind: ggml_matrix(kind) for kind in ggml.READERS},
    "awq": lambda: integer_matrix(4, 128),
    "gptq": lambda: integer_matrix(4, 64, zero=8, dtype=torch.float32),
    "short last group": lambda: integer_matrix(4, 320),
    "act-order": lambda: PermutedMatrix(integer_matrix(4, 128), torch.randperm(INPUTS)),
    "3 bits": lambda: integer_matrix(3, 128),
    "8 bits by channel": lambda: integer_matrix(8, INPUTS, zero=128),
    "8 bits with zeros": lambda: integer_matrix(8, 32),
    "fp8": float8_matrix,
    "nvfp4": nvfp4_matrix,
}


def decoded(kernels, matrix):
    weights = torch.empty(matrix.outputs, matrix.inputs)
    for output, row in enumerate(weights):
        kernels.decode_row(ffi.addressof(matrix), output, ffi.cast("float *", row.data_ptr()))
    return weights


def product(kernels, matrix, inputs, rows=None):
    rows = list(range(len(inputs))) if rows is None else rows
    pointer, room = ffi.addressof(matrix), torch.empty_like(inputs)
    encoded = (ffi.cast("void *", room.data_ptr()), len(inputs))
    for index, row in enumerate(inputs):
        kernels.encode_row(pointer, ffi.cast("float *", row.data_ptr()), encoded, index)
    sums = torch.empty(matrix.panels, len(rows), kernels.panel_outputs())
    for panel, target in enumerate(sums):
        kernels.multiply_panel(
            pointer, panel, encoded, rows, len(rows), ffi.cast("void *", target.data_ptr())
        )
    outputs = sums.transpose(0, 1).flatten(1)
    assert not outputs[:, matrix.outputs :].nan_to_num().any()
    return outputs[:, : matrix.outputs]


def error(found, expected):
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1)).max())


def check_products(kernels, matrix, weights, tolerance):
    inputs = dense(43, matrix.inputs) * torch.logspace(-6, 6, 43)[:, None]
    together = product(kernels, matrix, inputs)
    typical = inputs.std(1, keepdim=True) * weights.norm(dim=1)
    assert ((together - inputs @ weights.T) / typical).square().mean().sqrt() < tolerance
    for count in [*range(1, 15), 26, 35]:
        rows = [(5 * index + count) % 43 for index in range(count)]
        assert torch.equal(product(kernels, matrix, inputs, rows), together[rows])
        assert torch.equal(product(kernels, matrix, inputs[rows]), together[rows])


@pytest.mark.parametrize("form", EXACT)
def test_a_quantized_matrix_keeps_its_values_and_a_row_ignores_its_neighbours(kernels, form):
    weight, packer = EXACT[form](), Packer(ffi, kernels, "16-bit", None)
    matrix = packer.pack("w", weight)
    assert error(decoded(kernels, matrix), dequantize(weight)) < 2e-7
    check_products(kernels, matrix, dequantize(weight), 0.007)


@pytest.mark.parametrize("kind", ggml.READERS, ids=lambda kind: kind.name)
def test_ggml_blocks_stay_small(kernels, kind):
    weight, packer = ggml_matrix(kind, 32), Packer(ffi, kernels, "16-bit", None)
    packer.pack("w", weight[torch.arange(2048) % 32])
    assert packer.nbytes < 1.25 * 64 * weight.blocks.numel()


@pytest.mark.parametrize(
    ("precision", "weight_error", "product_error"),
    [("float32", 1e-9, 1e-6), ("16-bit", 3e-4, 2e-4), ("int8", 0.007, 0.007), ("int4", 0.081, 0.007)],
)
@pytest.mark.parametrize("inputs", [96, 1056])
def test_dense_weights_are_rounded_to_a_precision(kernels, precision, weight_error, product_error, inputs):
    weight, packer = dense(OUTPUTS + 3, inputs) * 0.02, Packer(ffi, kernels, precision, None)
    weight[4, :32], weight[5, :32] = 0, 0.03
    matrix = packer.pack("w", weight, slice(3, None))
    weights = decoded(kernels, matrix)
    assert error(weights.view(1, -1), weight[3:].view(1, -1)) < weight_error
    check_products(kernels, matrix, weights, product_error)


def test_a_kind_with_no_format_is_dequantized(kernels):
    weight, packer = ggml_matrix(Kind.IQ3_S), Packer(ffi, kernels, "16-bit", None)
    assert error(decoded(kernels, packer.pack("w", weight)), dequantize(weight)) < 3e-4


def test_a_matrix_may_have_its_own_precision(kernels):
    packer = Packer(ffi, kernels, "int4", None)
    packer.pack("w", dense(), precision="int8")
    assert packer.description == "8-bit"


@pytest.mark.parametrize("kind", [Kind.Q4_0, Kind.Q5_0, Kind.Q6_K, Kind.Q8_0])
@pytest.mark.parametrize("byte", [0x00, 0x80, 0xFF])
def test_the_largest_codes_and_inputs_do_not_overflow(kernels, kind, byte):
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.full((INPUTS // weights, size), byte, np.uint8)
    if kind == Kind.Q6_K:
        blocks[:, -18:] = [1] * 16 + [0, 0x3C]
    else:
        blocks[:, :2] = [0, 0x3C]
    weight, packer = (
        GgmlMatrix(torch.from_numpy(blocks).view(1, -1), kind),
        Packer(ffi, kernels, "16-bit", None),
    )
    inputs = torch.tensor([[1.0], [-1.0]]).repeat(1, INPUTS)
    found = product(kernels, packer.pack("w", weight), inputs)
    assert torch.allclose(found, inputs @ dequantize(weight).T, rtol=1e-4)


def test_an_outlier_costs_only_its_own_group_precision(kernels):
    weight, inputs, packer = dense(), dense(3), Packer(ffi, kernels, "int4", None)
    weight[:, :32], inputs[:, 0] = 0, 2000
    matrix = packer.pack("w", weight)
    assert error(product(kernels, matrix, inputs), inputs @ decoded(kernels, matrix).T) < 0.012


@pytest.mark.parametrize("precision", ["float32", "16-bit", "int8", "int4"])
def test_a_nan_reaches_its_own_row_and_a_zero_row_gives_zeros(kernels, precision):
    inputs, packer = dense(3), Packer(ffi, kernels, precision, None)
    inputs[0, 70], inputs[1] = torch.nan, 0
    found = product(kernels, packer.pack("w", dense()), inputs)
    assert found[0].isnan().all() and not found[1].any() and found[2].isfinite().all()


class TestCache:
    @pytest.fixture(autouse=True)
    def folder(self, kernels, tmp_path, monkeypatch):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        return tmp_path / "formwork" / "weights"

    def start(self, kernels, key="model", precision="int4", limit=10**6):
        """Whether the start had to read the weight."""
        packer, reads = Packer(ffi, kernels, precision, key, limit), []
        matrix = packer.pack("w", lambda: reads.append(1) or dense())
        packer.finish()
        assert error(decoded(kernels, matrix), dense()) < 0.1
        assert packer.is_cached == (not reads)
        return bool(reads)

    def test_a_second_start_reads_no_weights(self, kernels):
        assert [self.start(kernels), self.start(kernels)] == [True, False]
        assert self.start(kernels, key="other") and self.start(kernels, precision="int8")

    @pytest.mark.parametrize(
        "damage",
        [
            lambda data: b"",
            lambda data: bytes(4),
            lambda data: bytes(len(data)),
            lambda data: data[: len(data) // 2],
            lambda data: data[:100] + bytes([data[100] ^ 1]) + data[101:],
            lambda data: data.replace(b'"zero": 0', b'"zero": 1'),
        ],
    )
    def test_a_damaged_file_is_replaced(self, kernels, folder, damage):
        self.start(kernels)
        [path] = folder.iterdir()
        path.write_bytes(damage(path.read_bytes()))
        assert [self.start(kernels), self.start(kernels)] == [True, False]

    def test_the_least_recently_used_file_goes_first(self, kernels, folder):
        self.start(kernels, "a"), self.start(kernels, "b")
        for path in folder.iterdir():
            os.utime(path, (0, 0))
        limit = 5 * path.stat().st_size // 2
        assert [self.start(kernels, key, limit=limit) for key in "acab"] == [False, True, False, True]
        assert len(list(folder.iterdir())) == 2

    def test_a_model_above_the_limit_runs_uncached(self, kernels, folder, caplog):
        assert self.start(kernels, limit=1000) and not list(folder.iterdir())
        assert "not cached" in caplog.text

    def test_a_folder_that_cannot_be_made_is_no_obstacle(self, kernels, folder):
        folder.parent.touch()
        assert self.start(kernels) and self.start(kernels)

    def test_a_killed_starts_draft_is_removed_and_a_running_ones_is_kept(self, kernels, folder):
        self.start(kernels)
        running = Packer(ffi, kernels, "int4", "other", 10**6)
        running.pack("w", dense())
        (abandoned := folder / "killed.draft").write_bytes(bytes(100))
        assert not self.start(kernels) and not abandoned.exists()
        running.finish()
        assert not self.start(kernels, key="other")

    def test_an_unfinished_start_leaves_nothing(self, kernels, folder):
        Packer(ffi, kernels, "int4", "model", 10**6).pack("w", dense())
        assert not list(folder.iterdir())
