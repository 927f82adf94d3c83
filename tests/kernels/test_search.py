import math
import pickle
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from probestore import kernels
from probestore.errors import InvalidInputError
from probestore.kernels import columns, histogram, passes, sharded
from tests.kernels import references
from tests.kernels.references import DISTRIBUTIONS, SPECIAL, to_tuples

ALPHAS = [0, 1e-5, 0.1, 0.5, 0.999]
TARGETS = [0, 0.8, 0.9, 0.1 + 0.2 + 0.6, 0.97, 1]


def check_searches(search, scores, correct):
    n = len(scores)
    assert search.conformal_quantile(ALPHAS).tolist() == [references.conformal_quantile(scores, a) for a in ALPHAS]
    assert [search.conformal_quantile(alpha) for alpha in ALPHAS] == search.conformal_quantile(ALPHAS).tolist()
    assert to_tuples(search.lowest_threshold(TARGETS)) == [
        references.lowest_threshold(scores, correct, target) for target in TARGETS
    ]
    for levels in (2, 30):
        ranks = np.linspace(1, n, min(n, levels)).astype(int)
        assert to_tuples(search.kth_highest(ranks)) == [references.kth_highest(scores, correct, k) for k in ranks]
        near = scores[:levels].astype(np.float64)
        thresholds = [*near, *np.nextafter(near, np.inf), *SPECIAL, 1e300, -1e300]
        assert to_tuples(search.counts_at(thresholds)) == [references.counts_at(scores, correct, t) for t in thresholds]


@pytest.fixture
def small_limits(monkeypatch):
    """Makes a few thousand rows take the paths of many millions: sampling, radix splits and several batches."""
    monkeypatch.setattr(sharded, "MAX_UNSAMPLED_ROWS", 10)
    monkeypatch.setattr(sharded, "SAMPLE_SIZE", 8)
    monkeypatch.setattr(histogram, "MAX_GATHERED_ROWS", 10)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_searches_equal_sorting(cpu_target, distribution, dtype):
    scores, correct = DISTRIBUTIONS[distribution](np.random.default_rng(0), 70_001)
    scores = scores.astype(dtype)
    check_searches(kernels.ScorePieces.of([(scores, correct)]), scores, correct)
    check_searches(columns.ScoreColumns(scores, correct), scores, correct)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_shards_with_a_small_sample_and_little_memory_equal_sorting(small_limits, distribution, dtype):
    scores, correct = DISTRIBUTIONS[distribution](np.random.default_rng(1), 3000)
    scores = scores.astype(dtype)
    split_indices = [0, 1, 700, 700, 2900]
    shards = list(zip(np.split(scores, split_indices), np.split(correct, split_indices), strict=True))
    remote = kernels.ScorePieces(lambda function: [pickle.loads(pickle.dumps(function))(*shard) for shard in shards])
    check_searches(remote, scores, correct)


@given(
    rows=st.lists(st.tuples(st.sampled_from(SPECIAL) | st.floats(width=32, allow_nan=False), st.booleans())),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_any_small_input_equals_sorting(cpu_target, rows, dtype):
    scores, correct = np.array([row[0] for row in rows], dtype), np.array([row[1] for row in rows], bool)
    check_searches(kernels.ScorePieces.of([(scores, correct)]), scores, correct)
    check_searches(columns.ScoreColumns(scores, correct), scores, correct)


def test_shards_send_a_small_fraction_of_their_rows():
    scores, correct = DISTRIBUTIONS["normal"](np.random.default_rng(2), 1_000_000)
    message_sizes = []

    def map_shards(function):
        results = [function(scores[i::4], correct[i::4]) for i in range(4)]
        message_sizes.append(len(pickle.dumps(results)))
        return results

    search = kernels.ScorePieces(map_shards)
    assert search.conformal_quantile(0.1) == references.conformal_quantile(scores, 0.1)
    assert search.lowest_threshold(0.9) == references.lowest_threshold(scores, correct, 0.9)
    assert sum(message_sizes) < scores.nbytes / 10


def test_the_rank_comes_from_the_decimal_as_written():
    assert kernels.conformal_quantile(range(1, 20), 0.1) == 18
    assert kernels.conformal_quantile(range(1, 10), 0.7) == 3  # In floating point, 10 * (1 - 0.7) is above 3.
    assert kernels.conformal_quantile(range(1, 10), np.float32(0.7)) == 3
    assert kernels.conformal_quantile(range(1, 6), Fraction(1, 3)) == 4


def test_too_few_rows_give_infinity():
    assert [kernels.conformal_quantile(np.arange(n), 0.1) for n in (0, 8, 9)] == [math.inf, math.inf, 8]


def test_the_lowest_threshold_is_found_below_an_infeasible_range():
    correct = np.array([True] * 5 + [False] * 3 + [True] * 22 + [False] * 10)
    assert kernels.lowest_threshold(-np.arange(40.0), correct, 0.9) == (-29, 30, 3)


def test_ties_stay_together():
    scores, correct = np.array([2.0] + [1.0] * 99), np.arange(100) < 50
    assert kernels.lowest_threshold(scores, correct, 0.9) == (2, 1, 0)
    assert kernels.kth_highest(scores, correct, 2) == (1, 100, 50)
    assert kernels.counts_at([0.0, -0.0], [1, 0], 0.0) == (0, 2, 1)


def test_a_target_is_met_exactly_or_not_at_all():
    correct = np.arange(10) > 0
    assert kernels.lowest_threshold(np.ones(10), correct, 0.9).n_rows == 10
    assert kernels.lowest_threshold(np.ones(10), correct, math.nextafter(0.9, 1)) == (math.inf, 0, 0)


def test_columns_are_searched_independently():
    rng = np.random.default_rng(3)
    scores, correct = rng.normal(size=(500, 3)).astype(np.float32), rng.random((500, 3)) < 0.85
    quantiles = kernels.conformal_quantile(torch.from_numpy(scores), [0.1, 0.2])
    lowest = kernels.lowest_threshold(scores, correct, [0.8, 0.86])
    assert quantiles.shape == lowest.threshold.shape == (2, 3)
    for i in range(3):
        assert quantiles[1, i] == references.conformal_quantile(scores[:, i], 0.2)
        assert to_tuples(values[1] for values in lowest)[i] == references.lowest_threshold(
            *scores.T[[i]], correct[:, i], 0.86
        )
    np.testing.assert_equal(kernels.counts_at(scores, correct, lowest.threshold), lowest)
    shared = kernels.kth_highest(scores, correct[:, 0], 7)
    assert to_tuples(shared) == [references.kth_highest(column, correct[:, 0], 7) for column in scores.T]


@pytest.mark.parametrize("row_count", [0, 17, 2003])
@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray, lambda array: array[::-1, ::-1]])
def test_many_columns_in_any_layout_equal_the_sharded_search(cpu_target, monkeypatch, row_count, layout):
    rng = np.random.default_rng(4)
    draws = [draw(rng, row_count) for draw in [*DISTRIBUTIONS.values()] * 3]
    scores, correct = (np.stack(arrays, 1) for arrays in zip(*draws, strict=True))
    scores, correct = layout(scores.astype(np.float32)), layout(correct)
    monkeypatch.setattr(columns, "get_thread_count", lambda: 3)

    def search_all():
        return [
            kernels.conformal_quantile(scores, [0.1, 0, 0.9]),
            kernels.lowest_threshold(scores, correct, TARGETS),
            kernels.kth_highest(scores, correct[:, 0], np.arange(row_count, 0, -3)),
            kernels.counts_at(scores, correct, scores[:40]),
        ]

    actual = search_all()
    for name in ("MAX_DIRECT_ROWS", "MAX_DIRECT_COUNT_ROWS"):
        monkeypatch.setattr(columns, name, -1)
    np.testing.assert_equal(actual, search_all())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int64])
def test_other_dtypes_are_widened_exactly(dtype):
    assert kernels.conformal_quantile(torch.arange(1, 20).to(dtype), 0.1) == 18


@pytest.mark.parametrize("rows", [3, 70_000])
@pytest.mark.parametrize("bits", [0x7FC00000, 0xFFC00000, 0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF])
def test_any_nan_is_an_error(cpu_target, rows, bits):
    scores = np.ones(rows, np.float32)
    scores.view(np.uint32)[1::2] = bits
    for search in (kernels.lowest_threshold, kernels.kth_highest, kernels.counts_at):
        with pytest.raises(InvalidInputError, match=f"scores must not be NaN, but {rows // 2} of {rows}"):
            search(scores, np.ones(rows, bool), 1)
    scores.view(np.uint32)[3::2] = 0
    for alpha in (0, 0.5):
        with pytest.raises(InvalidInputError, match=f"NaN, but 1 of {rows}"):
            kernels.conformal_quantile(scores, alpha)


@pytest.mark.parametrize("after", [0.5, 2.0])
def test_scores_that_change_between_passes_are_an_error(after):
    def map_shards(function):
        is_gathering = getattr(function, "func", None) is passes.gather_bins
        return [function(np.full(100_000, after) if is_gathering else np.linspace(0, 1, 100_000), None)]

    with pytest.raises(InvalidInputError, match="changed"):
        kernels.ScorePieces(map_shards).conformal_quantile(0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.conformal_quantile([1, 2], 1.5), "alpha must be between 0 and 1, not 1.5"),
        (lambda: kernels.conformal_quantile([1, 2], 1), "alpha must be below 1"),
        (lambda: kernels.conformal_quantile([1, 2], math.nan), "alpha must be a number"),
        (lambda: kernels.conformal_quantile(["a"], 0.1), "scores must hold real numbers"),
        (lambda: kernels.conformal_quantile(np.ones((2, 2, 2)), 0.1), r"scores must have shape .* not \[2, 2, 2\]"),
        (lambda: kernels.lowest_threshold([1, 2], [True], 0.9), r"correct must have shape \[2\], not \[1\]"),
        (lambda: kernels.lowest_threshold([1, 2], [0.5, 1], 0.9), "correct must hold only booleans"),
        (lambda: kernels.lowest_threshold([1, 2], None, 0.9), "correct must say"),
        (lambda: kernels.lowest_threshold([1, 2], [1, 1], 90), "target must be between 0 and 1"),
        (lambda: kernels.kth_highest([1, 2], [1, 1], [0, 2]), "ranks must be whole numbers from 1 to 2"),
        (lambda: kernels.counts_at([1, 2], [1, 1], math.nan), "thresholds must not be NaN"),
        (lambda: kernels.counts_at(np.ones((2, 3)), [1, 1], np.ones((1, 2))), "thresholds must have 3 columns"),
        (lambda: kernels.ScorePieces.of([(np.ones(1, "f4"), None), (np.ones(1), None)]), "same dtype"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(InvalidInputError, match=message):
        call()
