import pytest
import torch

from probestore import ProbestoreError
from probestore.kernels.norm import rms_norm


@pytest.mark.parametrize("shape", [(1, 1), (0, 8), (3, 2, 19), (700, 576)])
def test_matches_float64(cpu_target, shape):
    torch.manual_seed(0)
    rows, weight = torch.randn(shape) * 30, torch.randn(shape[-1])
    expected = torch.rms_norm(rows.double(), shape[-1:], weight.double(), 0.5)
    torch.testing.assert_close(rms_norm(weight.numpy(), 0.5, rows), expected.float())


def test_rows_of_another_width_are_refused():
    with pytest.raises(ProbestoreError, match="rows must have shape"):
        rms_norm(torch.ones(4).numpy(), 1e-5, torch.ones(2, 8))
