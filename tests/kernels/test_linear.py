import pytest
import torch

from probestore import ProbestoreError
from probestore.kernels.linear import PanelLinear


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 1, 1), (5, 33, 16), (7, 64, 50), (131, 1500, 97), (2401, 1400, 3), (12, 8, 700)]
)
@pytest.mark.parametrize("biased", [True, False])
def test_matches_float64_whatever_the_other_rows(cpu_target, rows, inputs, outputs, biased):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(1, inputs, rows).mT, torch.randn(outputs, inputs), torch.randn(outputs) * biased
    layer = PanelLinear(weight, bias if biased else None)
    error = (layer(x) - (x.double() @ weight.double().T + bias)).abs()
    assert (error <= (inputs + 1) * torch.finfo().eps * (x.abs() @ weight.abs().T + bias.abs())).all()
    assert torch.equal(layer(x)[:, -1:], layer(x[:, -1:])) and layer(x).is_contiguous()


def test_no_rows_and_wrong_rows():
    layer = PanelLinear(torch.ones(3, 4), None)
    assert layer(torch.ones(1, 0, 4)).shape == (1, 0, 3)
    with pytest.raises(ProbestoreError, match="rows must be float32"):
        layer(torch.ones(2, 4).double())
    with pytest.raises(ProbestoreError, match="weights must have shape"):
        layer(torch.ones(2, 6))
    with pytest.raises(ProbestoreError, match="rows must have an even width"):
        layer(torch.ones(2, 5))


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 64, 200), (1, 2, 16), (9, 576, 70), (3, 7, 70), (4100, 6, 40)]
)
def test_bfloat16_weights_take_half_the_bytes_and_change_no_bit(cpu_target, rows, inputs, outputs):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, inputs), torch.randn(outputs, inputs).bfloat16().float()
    narrow, wide = (PanelLinear(torch.cat([weight, torch.full((1, inputs), last)]), None) for last in (0.5, 0.1))
    assert torch.equal(narrow(x)[:, :-1], wide(x)[:, :-1])
    assert wide._weights.nbytes == narrow._weights.nbytes * (1 if inputs % 2 else 2)
