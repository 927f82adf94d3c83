import numpy as np
import pytest
import torch

from probestore.errors import InvalidInputError
from probestore.kernels.dequantization import average_quantized_rows, dequantize_rows, fold_statistics, score_quantized


def generate_quantized_states(width, token_count=61):
    """Powers of two and integers, so that every result is exact in float32."""
    rng = np.random.default_rng(width)
    values = rng.integers(-127, 128, (token_count, width), np.int8)
    token_scales = (2.0 ** rng.integers(-1, 2, token_count)).astype(np.float32)
    statistics = np.stack([rng.integers(-9, 9, (3, width)), 2 ** rng.integers(0, 2, (3, width))], 1).astype(np.float32)
    return values, token_scales, statistics, values * token_scales[:, None] * statistics[:, 1:] + statistics[:, :1]


@pytest.mark.parametrize("width", [1, 15, 64, 1031])
def test_gathered_rows_equal_the_formula(cpu_target, width):
    values, token_scales, statistics, states = generate_quantized_states(width)
    rng = np.random.default_rng(0)
    rows, groups = rng.integers(0, 61, 300), rng.integers(0, 3, 61, np.int32)
    expected = states[groups[rows], rows]
    assert np.array_equal(dequantize_rows(values, token_scales, statistics, rows, groups, dtype="float32"), expected)
    expected_bits = torch.from_numpy(expected).bfloat16().view(torch.uint16)
    assert np.array_equal(dequantize_rows(values, token_scales, statistics, rows, groups, threads=2), expected_bits)
    means = average_quantized_rows(values, token_scales, statistics[0], rows, np.array([0, 1, 44]))
    np.testing.assert_allclose(means, [run.mean(0) for run in np.split(states[0, rows], [1, 44])], atol=1e-4)


@pytest.mark.parametrize("probe_count", [1, 5, 12, 37])
@pytest.mark.parametrize("width", [15, 1031])
def test_scores_equal_those_of_the_floats(cpu_target, width, probe_count):
    values, token_scales, statistics, states = generate_quantized_states(width)
    rng = np.random.default_rng(0)
    weights, bias = (rng.integers(-3, 4, shape).astype(np.float32) for shape in ((probe_count, width), probe_count))
    scores = score_quantized(values, token_scales, *fold_statistics(weights, bias, statistics[0]))
    assert np.array_equal(scores, states[0] @ weights.T + bias)


def test_score_does_not_depend_on_other_rows_or_probes(cpu_target):
    values, _, statistics, _ = generate_quantized_states(100)
    rng = np.random.default_rng(0)
    weights, bias, token_scales = (rng.standard_normal(shape, np.float32) for shape in ((19, 100), 19, 61))
    scores = score_quantized(values, token_scales, *fold_statistics(weights, bias, statistics[0]))
    alone = score_quantized(values[7:8], token_scales[7:8], *fold_statistics(weights[2:3], bias[2:3], statistics[0]))
    assert alone.item() == scores[7, 2]


def test_indices_are_checked():
    values, token_scales, statistics, _ = generate_quantized_states(4)
    with pytest.raises(InvalidInputError, match="values must have row 61, not 61 rows"):
        dequantize_rows(values, token_scales, statistics, np.array([61]))
    with pytest.raises(InvalidInputError, match="channel_statistics must have group 3, not 3 groups"):
        dequantize_rows(values, token_scales, statistics, groups=np.full(61, 3, np.int32))
    with pytest.raises(InvalidInputError, match="offsets must increase"):
        average_quantized_rows(values, token_scales, statistics[0], np.arange(5), np.array([0, 6]))
