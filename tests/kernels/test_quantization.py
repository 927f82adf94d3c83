import pytest
import torch

from probestore.kernels.quantization import quantize_states


def test_outlier_channels_and_tokens_cost_the_others_no_precision():
    torch.manual_seed(0)
    states = torch.randn(2, 3000, 64)
    states[..., 3] = 500 + 40 * states[..., 3]
    states[:, 0] *= 300
    errors = (quantize_states(states).dequantize() - states)[:, 1:, 4:].norm(dim=-1) / states[:, 1:, 4:].norm(dim=-1)
    assert errors.mean() < 0.007
    scales = states.abs().amax(-1, keepdim=True) / 127  # the control: one scale for each token
    assert ((states / scales).round() * scales - states)[:, 1:, 4:].norm(dim=-1).mean() > 50 * errors.mean()


@pytest.mark.parametrize("token_count", [1, 2, 700])
def test_constant_and_sparse_channels_are_kept(token_count):
    states = torch.zeros(1, token_count, 4, dtype=torch.bfloat16)
    states[..., 0], states[0, -1, 1] = 7.0, 1e4
    quantized = quantize_states(states)
    assert quantized.channel_scales.gt(0).all()
    torch.testing.assert_close(quantized.dequantize(), states.float())
