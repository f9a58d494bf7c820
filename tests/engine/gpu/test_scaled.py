"""Products on the FP8 tensor cores, against float32 products of the checkpoint's values."""

import pytest
import torch

from formwork.engine.gpu import support
from formwork.engine.gpu.packed import packing, scaled
from formwork.engine.gpu.packed.loading import packed_model
from formwork.engine.gpu.packed.matrix import join
from formwork.engine.gpu.packed.packing import pack
from formwork.engine.gpu.packed.products import multiply
from formwork.engine.gpu.packed.scaled import FP8_TOKENS
from formwork.engine.weights.methods.layout import float8_matrix
from tests import stand_in
from tests.engine.devices import KERNEL_DEVICE, NEEDS_GPU
from tests.engine.models import tiny
from tests.engine.weights.memory import MemoryCheckpoint

pytestmark = NEEDS_GPU

FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def _card(monkeypatch):
    if not support.has_fp8(KERNEL_DEVICE):
        pytest.skip("needs a card with FP8")
    if stand_in.ACTIVE:
        monkeypatch.setattr(torch.version, "cuda", "12.9")


def source(rows, inputs, grid):
    torch.manual_seed(rows)
    scales = 2 ** torch.empty(grid).uniform_(-14, -10)
    return float8_matrix((torch.randn(rows, inputs) * 90).clamp(-448, 448).to(FP8), scales, (), ())


def packed(matrix, dtype=torch.bfloat16):
    return pack(matrix, KERNEL_DEVICE, dtype)


def rounded(states, width):
    """Rounds activations to FP8, with a scale for each `width` inputs of a token."""
    groups = states.float().unflatten(1, (-1, width))
    scales = groups.abs().amax(2, keepdim=True).clamp(min=1e-20) / 448
    return ((groups / scales).to(FP8).float() * scales).flatten(1)


@pytest.mark.parametrize(
    ("rows", "inputs", "grid"), [(48, 200, (48, 1)), (48, 128, (1, 1)), (256, 512, (2, 4))]
)
def test_many_tokens_are_rounded_and_few_are_not(rows, inputs, grid, monkeypatch):
    if grid[1] > 1 and not scaled._has_block_scales(KERNEL_DEVICE):
        pytest.skip("needs Hopper and CUDA 12.9")
    monkeypatch.setattr(packing, "_WEIGHTS_AT_ONCE", 1)
    sources = source(rows, inputs, grid), source(2 * rows, inputs, (min(2 * grid[0], grid[0] ** 2), grid[1]))
    matrix = join([packed(each) for each in sources])[rows:]
    weights, bias = sources[1].dequantize(), torch.randn(2 * rows).bfloat16() / 100
    states = (torch.randn(FP8_TOKENS + 1, inputs) * torch.logspace(-1, 3, FP8_TOKENS + 1)[:, None]).bfloat16()
    states[1] = 0
    wider = torch.zeros(len(states), 2 * rows + 8, dtype=torch.bfloat16, device=KERNEL_DEVICE)
    multiply(states.to(KERNEL_DEVICE), matrix, bias.to(KERNEL_DEVICE), wider[:, :-8])
    few = multiply(states[:4].to(KERNEL_DEVICE), matrix, bias.to(KERNEL_DEVICE))
    # The two expectations are about 0.03 apart.
    for found, inputs_used in (wider[:, :-8], rounded(states, inputs // grid[1])), (few, states[:4].float()):
        expected = inputs_used @ weights.T + bias
        assert ((found.cpu() - expected).norm(dim=1) / expected.norm(dim=1)).mean() < 0.008
    assert not wider[:, -8:].any()


@pytest.mark.parametrize(
    ("capability", "cuda", "heights"),
    [
        ((8, 6), "13.0", [None, None]),
        ((8, 9), "13.0", [1, None]),
        ((9, 0), "12.8", [1, None]),
        ((9, 0), "13.0", [1, 128]),
        ((12, 0), "13.0", [1, None]),
    ],
)
def test_which_cards_take_which_scales(capability, cuda, heights, monkeypatch):
    monkeypatch.setattr(support, "capability", lambda _: capability)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    found = [packed(source(128, 512, grid)).fp8_scales for grid in ((128, 1), (1, 4))]
    assert [each and each.height for each in found] == heights


def test_what_torch_would_refuse_or_get_wrong_keeps_our_own_kernel():
    assert not packed(source(128, 384, (1, 3))).fp8_scales
    assert not packed(source(128, 512, (2, 4))).fp8_scales
    assert not packed(source(40, 128, (40, 1))).fp8_scales
    assert not packed(source(48, 128, (48, 1)))[8:24].fp8_scales
    assert not packed(source(256, 512, (2, 4)))[64:192].fp8_scales
    assert not packed(source(48, 128, (48, 1)), torch.float16).fp8_scales


def refuse(*_, **__):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize("product", [None, refuse, lambda a, b, *_, **__: a.bfloat16() @ b.bfloat16()])
def test_a_torch_whose_product_fails_at_start_up_is_not_used(product, monkeypatch, caplog):
    if product:
        monkeypatch.setattr(torch, "_scaled_mm", product)
    checkpoint = MemoryCheckpoint(tiny.tiny_model("llama", num_hidden_layers=1))
    monkeypatch.setattr("formwork.engine.gpu.packed.loading._Packer._check", lambda *_: None)
    model = packed_model(checkpoint, KERNEL_DEVICE, torch.bfloat16, "fp8")
    assert bool(model.model.layers[0].mlp.down_proj.weight.matrix.fp8_scales) == (not product)
    assert caplog.text.count("FP8 product is not used") == bool(product)
