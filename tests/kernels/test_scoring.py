import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from probestore import kernels
from probestore.errors import InvalidInputError

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def make_inputs(rows, width, probes, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(rows + width + probes)
    acts, weights, bias = (
        torch.randn(shape, generator=generator) for shape in [(rows, width), (probes, width), (probes,)]
    )
    return acts.to(dtype), weights, bias


def assert_accurate(logits, acts, weights, bias):
    acts, weights, bias = acts.double(), weights.double(), bias.double()
    # No sum is longer than a quarter of a 1,024-element segment, plus the joining of lanes and segments.
    steps = min(acts.shape[1], 1024) / 4 + 8 + acts.shape[1] / 1024
    bound = steps * 2.0**-24 * (acts.abs() @ weights.abs().T + bias.abs())
    assert logits.dtype == torch.float32 and logits.shape == bound.shape
    assert ((logits - (acts @ weights.T + bias)).abs() <= bound).all()


@given(
    rows=st.integers(0, 70),
    width=st.integers(0, 70) | st.sampled_from([576, 1023, 1024, 1025, 2100]),
    probes=st.integers(0, 14) | st.sampled_from([63, 67, 256]),
    dtype=st.sampled_from(DTYPES),
)
def test_scores_match_float64(cpu_target, rows, width, probes, dtype):
    inputs = make_inputs(rows, width, probes, dtype)
    assert_accurate(kernels.score(*inputs), *inputs)


@pytest.mark.parametrize("width", [7, 576, 2071])
def test_a_score_depends_on_its_row_and_probe_alone(cpu_target, width):
    acts, weights, bias = make_inputs(403, width, 70)
    expected = kernels.score(acts, weights, bias)
    for rows in (slice(5, 6), slice(3, 20), slice(None, None, 3)):
        for probes in (*(slice(2, 2 + n) for n in range(1, 13)), slice(None)):
            assert torch.equal(kernels.score(acts[rows], weights[probes], bias[probes]), expected[rows, probes])
    assert torch.equal(kernels.score(acts.float(), weights, bias), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_is_widened_exactly(cpu_target, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)[:, None]
    logits = kernels.score(values, [[1.0]], [0.0])
    torch.testing.assert_close(logits, values.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("probes", [1, 20])
def test_non_finite_values_stay_in_their_own_row(cpu_target, probes):
    padded, weights, bias = make_inputs(30, 40, probes)
    padded[:, 37:] = torch.nan
    acts, weights = padded[:, :37], weights[:, :37]
    clean = kernels.score(acts, weights, bias)
    acts[3, 36], acts[4, 0] = torch.inf, torch.nan
    logits = kernels.score(acts, weights, bias)
    assert logits[3].isinf().all() and logits[4].isnan().all()
    assert torch.equal(logits[:3], clean[:3]) and torch.equal(logits[5:], clean[5:]) and clean.isfinite().all()


@pytest.mark.parametrize(
    "rows", [[], [7], [49, 0, 0, 3] * 9, np.arange(50, dtype=np.uint8)[::-2], torch.tensor([2, 1])]
)
@pytest.mark.parametrize("probes", [2, 11])
def test_selected_rows(cpu_target, rows, probes):
    acts, weights, bias = make_inputs(50, 33, probes)
    expected = kernels.score(acts, weights, bias)[[int(row) for row in rows]]
    assert torch.equal(kernels.score(acts, weights, bias, rows), expected)


def test_mapped_bfloat16_bits_give_an_array(tmp_path):
    acts, weights, bias = make_inputs(20, 50, 3)
    (tmp_path / "bits").write_bytes(b"ab" + acts.view(torch.uint16).numpy().tobytes())
    mapped = np.memmap(tmp_path / "bits", np.uint16, "r", offset=2, shape=(20, 50))
    logits = kernels.score(mapped[::-1], weights.double().numpy(), bias.tolist())
    assert type(logits) is np.ndarray
    np.testing.assert_array_equal(logits[::-1], kernels.score(acts, weights, bias))


def test_tensors_that_need_gradients_are_read():
    acts, weights, bias = make_inputs(4, 9, 2)
    expected = kernels.score(acts, weights, bias)
    assert torch.equal(kernels.score(*(tensor.requires_grad_() for tensor in (acts, weights, bias))), expected)


@pytest.mark.parametrize("classes", [1, 2, 5, 150])
def test_class_and_margin_follow_from_the_logits(cpu_target, classes):
    acts, weights, bias = make_inputs(801, 45, 3 * classes)
    logits = kernels.score(acts, weights, bias).view(801, 3, classes)
    top = (torch.cat([torch.zeros_like(logits), logits], -1) if classes == 1 else logits).topk(2)
    weights, bias = weights.view(3, classes, 45), bias.view(3, classes)
    winners, margins = kernels.classify(acts, weights, bias)
    assert torch.equal(winners, top.indices[..., 0]) and torch.equal(margins, top.values[..., 0] - top.values[..., 1])
    winner, margin = kernels.classify(acts, weights[1], bias[1], rows=[9, 2])
    assert torch.equal(winner, winners[[9, 2], 1]) and torch.equal(margin, margins[[9, 2], 1])


@pytest.mark.parametrize(
    ("logits", "winner", "margin"),
    [
        ([0.0], 0, 0),
        ([-40.0], 0, 40),
        ([50.0], 1, 50),
        ([1, 3, 3], 1, 0),
        ([-np.inf, 2], 1, np.inf),
        ([np.nan], 0, np.nan),
        ([1, 9, np.nan], 0, np.nan),
        ([np.inf, np.inf], 0, np.nan),
    ],
)
def test_ties_go_to_the_lower_class_and_nan_is_never_confident(logits, winner, margin):
    result = kernels.classify(np.zeros((1, 1), np.float32), np.zeros((len(logits), 1)), logits)
    np.testing.assert_equal(result, ([winner], [margin]))


ACTS, WEIGHTS, BIAS = np.ones((3, 4), np.float32), np.ones((2, 4)), np.ones(2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((ACTS.astype(float), WEIGHTS, BIAS), "acts must be bfloat16 or float16 or float32, not float64"),
        ((torch.ones(3, 4, dtype=torch.int64), WEIGHTS, BIAS), "acts must be bfloat16 .* not int64"),
        ((ACTS.astype(">f4"), WEIGHTS, BIAS), "acts must be bfloat16"),
        ((ACTS[0], WEIGHTS, BIAS), r"acts must be .* \[rows, width\], not \[4\]"),
        ((ACTS.tolist(), WEIGHTS, BIAS), "acts must be an array or a tensor .* not list"),
        ((np.asfortranarray(ACTS), WEIGHTS, BIAS), "acts must be contiguous along its last axis"),
        ((np.frombuffer(bytes(49), "f4", offset=1).reshape(3, 4), WEIGHTS, BIAS), "acts must be aligned"),
        ((torch.ones(3, 4, device="meta"), WEIGHTS, BIAS), "acts must be .* meta"),
        ((ACTS, WEIGHTS[:, :3], BIAS), r"weights must have shape \[any, 4\], not \[2, 3\]"),
        ((ACTS, WEIGHTS[0], BIAS), r"weights must have shape \[any, 4\], not \[4\]"),
        ((ACTS, torch.ones(2, 4, device="meta"), BIAS), "weights must be on cpu, not meta"),
        ((ACTS, WEIGHTS, BIAS[:1]), r"bias must have shape \[2\], not \[1\]"),
        ((ACTS, WEIGHTS, None), "bias must hold real numbers"),
        ((ACTS, WEIGHTS, BIAS, [0, 3]), "rows holds 3, but acts has 3 rows"),
        ((ACTS, WEIGHTS, BIAS, [-1]), "rows holds -1"),
        ((ACTS, WEIGHTS, BIAS, [True, False, True]), "rows must be a list of row indices, not bool"),
    ],
)
@pytest.mark.parametrize("function", [kernels.score, kernels.classify])
def test_bad_arguments_are_named(function, arguments, message):
    with pytest.raises(InvalidInputError, match=message):
        function(*arguments)
