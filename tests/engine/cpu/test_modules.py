import pytest
import torch
from torch.nn import functional

from formwork.engine.cpu.modules import PackedLinear, attend_all, new_packer


def error(ours, expected):
    return (ours - expected).norm() / expected.norm()


@pytest.mark.parametrize(("precision", "tolerance"), [("16-bit", 1e-3), ("int8", 2e-2)])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 32, 20), (7, 588, 70), (301, 96, 256)])
def test_a_packed_linear_is_torchs(precision, tolerance, rows, inputs, outputs):
    torch.manual_seed(0)
    weight, bias, states = torch.randn(outputs, inputs), torch.randn(outputs), torch.randn(2, rows, inputs)
    expected, packer = functional.linear(states, weight, bias), new_packer(precision)
    assert error(PackedLinear(packer, weight, bias)(states), expected) < tolerance
    activated = functional.gelu(expected, approximate="tanh")
    assert error(PackedLinear(packer, weight, bias, gelu=True)(states), activated) < tolerance


def test_rows_of_another_width_are_refused():
    with pytest.raises(ValueError, match="doesn't fit"):
        PackedLinear(new_packer("16-bit"), torch.ones(8, 64))(torch.ones(3, 32))


@pytest.mark.parametrize(("tokens", "heads", "dim"), [(1, 1, 32), (50, 3, 72), (129, 2, 20), (601, 2, 64)])
def test_attention_is_torchs(tokens, heads, dim):
    torch.manual_seed(0)
    states = torch.randn(3, tokens, heads, dim)
    expected = functional.scaled_dot_product_attention(*states.transpose(1, 2), scale=0.2).transpose(0, 1)
    assert error(attend_all(*states, 0.2), expected) < 2e-3


def test_attentions_sums_hold_when_every_weight_and_value_is_at_its_largest():
    same = torch.full((256, 1, 16), -3.0)
    assert error(attend_all(same, same, same, 0.25), same) < 1e-3
