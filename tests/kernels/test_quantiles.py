import math
import pickle
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest

from probestore import kernels
from probestore.errors import InvalidInputError
from probestore.kernels import quantiles, score_summary
from probestore.kernels.score_summary import RepeatedScores
from tests.kernels.references import DISTRIBUTIONS

QUANTILES = [0.99, 0, 0.07, 0.5, 0.501, 1]


def make_scores(row_count):
    rng = np.random.default_rng(0)
    return np.stack([draw(rng, row_count)[0] for draw in DISTRIBUTIONS.values()] * 3, 1).astype(np.float32)


def get_expected(scores, levels):
    return np.sort(scores, 0)[[max(math.ceil(Fraction(str(level)) * len(scores)), 1) - 1 for level in levels]]


class Shards:
    """Pickles the function and its results, as a cluster does, and records each pass's bytes."""

    def __init__(self, scores, shard_count=4):
        self.shards, self.pass_bytes = np.array_split(scores, shard_count), []

    def __call__(self, summarize):
        summarize = pickle.loads(pickle.dumps(summarize))
        messages = [pickle.dumps(summarize(np.array_split(shard, 3))) for shard in reversed(self.shards)]
        self.pass_bytes.append(sum(map(len, messages)))
        return map(pickle.loads, messages)


@pytest.mark.parametrize("row_count", [1, 2, 100, 20_000])
@pytest.mark.parametrize("sample_kind", ["none", "random", "biased", "nan"])
def test_quantiles_equal_a_sort(monkeypatch, row_count, sample_kind):
    monkeypatch.setattr(score_summary, "MIN_PENDING_ENTRIES", 100)
    scores = make_scores(row_count)
    random = np.random.default_rng(1).permutation(scores)[:2000]
    sample = {"none": None, "random": random, "biased": np.sort(scores, 0)[:2000], "nan": random * np.nan}[sample_kind]
    shards = Shards(scores)
    actual = kernels.compute_quantiles(shards, QUANTILES, scores.shape[1], sample=sample)
    assert actual.dtype == np.float32
    np.testing.assert_equal(actual, get_expected(scores, QUANTILES))
    if row_count > 2000 and sample_kind != "nan":
        assert len(shards.pass_bytes) == (1 if sample_kind == "random" else 2)


@pytest.mark.parametrize("row_count", [0, 400_000])
def test_too_many_predicted_candidates_take_a_second_pass(monkeypatch, row_count):
    monkeypatch.setattr(quantiles, "MAX_PREDICTED_CANDIDATES", 1000)
    scores = np.random.default_rng(0).standard_normal((400_000, 2), np.float32)
    shards = Shards(scores, 2)
    actual = kernels.compute_quantiles(shards, 0.99, 2, sample=scores[:5000], row_count=row_count)
    np.testing.assert_equal(actual, get_expected(scores, [0.99])[0])
    assert len(shards.pass_bytes) == 2 and sum(shards.pass_bytes) < scores.nbytes / (4 if row_count else 2)


def test_memory_does_not_grow_with_the_rows(monkeypatch):
    monkeypatch.setattr(score_summary, "MIN_PENDING_ENTRIES", 10_000)
    batch, peaks = np.random.default_rng(0).standard_normal((2000, 4), np.float32), []
    batch[:, 0] = 1
    for count in (30, 300):
        tracemalloc.start()
        kernels.compute_quantiles(lambda summarize, count=count: (summarize([batch]) for _ in range(count)), 0.5, 4)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.parametrize(
    ("passes", "level", "message"),
    [
        ([[[1], [np.nan], [np.inf]]], 0, "scores must not be NaN, but 1 of 3"),
        ([np.empty((0, 1))], 0.5, "0 rows"),
        ([[[1, 2]]], 0.5, r"scores must be float32 of shape \[rows, 1\]"),
        ([[[1]], [[2]]], 0.5, "changed"),
        ([], 99, "quantiles must be between 0 and 1, not 99"),
    ],
)
def test_bad_input_is_named(passes, level, message):
    batches = (np.array(scores, np.float32) for scores in passes)
    with pytest.raises(InvalidInputError, match=message):
        kernels.compute_quantiles(lambda summarize: [summarize([next(batches)])], level, 1)


@pytest.mark.parametrize(("row_count", "k"), [(0, 3), (7, 20), (50, 20), (3000, 1), (3000, 20)])
def test_top_scores_equal_a_stable_sort_in_any_order(row_count, k):
    scores = make_scores(row_count)
    consecutive, merged = (kernels.TopScores(k, scores.shape[1]) for _ in range(2))
    for start in reversed(range(0, row_count, 700)):
        consecutive.add(scores[start : start + 700], start)
    for rows in np.array_split(np.random.default_rng(0).permutation(row_count), 5):
        shard = kernels.TopScores(k, scores.shape[1])
        shard.add(scores[rows], rows)
        merged.merge(pickle.loads(pickle.dumps(shard)))
    expected = np.argsort(-scores, 0, kind="stable")[:k]
    for top in (consecutive, merged):
        np.testing.assert_equal(top.indices, expected.T)
        assert top.scores.tobytes() == np.take_along_axis(scores, expected, 0).T.tobytes()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.TopScores(0, 1), "k must be a positive integer, not 0"),
        (lambda: kernels.TopScores(1, 1).add(np.float32([[1], [np.nan]] * 9), 0), "NaN, but 9 of 18"),
        (lambda: kernels.TopScores(1, 1).add(np.ones((2, 1)), 0), "scores must be float32"),
        (lambda: kernels.TopScores(1, 1).add(np.ones((2, 1), "f4"), [0]), "indices must be one integer or 2"),
        (lambda: kernels.TopScores(1, 1).merge(kernels.TopScores(2, 1)), "other must have k=1"),
    ],
)
def test_bad_top_score_arguments_are_named(call, message):
    with pytest.raises(InvalidInputError, match=message):
        call()


def test_repeated_rows_count_as_their_copies():
    rng = np.random.default_rng(0)
    scores, repeats = rng.standard_normal((500, 3), "float32"), rng.choice([0, 1, 2, 7, 1000], 500)
    batches = [RepeatedScores(scores[:200], repeats[:200]), RepeatedScores(scores[200:], repeats[200:]), scores[:9]]
    actual = kernels.compute_quantiles(lambda summarize: [summarize(batches)], [0, 0.25, 0.5, 1], 3)
    copies = np.vstack([scores.repeat(repeats, 0), scores[:9]])
    np.testing.assert_equal(actual, np.quantile(copies, [0, 0.25, 0.5, 1], axis=0, method="inverted_cdf"))
    with pytest.raises(InvalidInputError, match="repeats must be 500 integers from 0 up"):
        kernels.compute_quantiles(lambda summarize: [summarize([RepeatedScores(scores, -repeats)])], 0.5, 3)


@pytest.mark.parametrize("key_count", [3, 40, 10**9])
def test_top_scores_keep_the_first_row_of_each_key(key_count):
    rng = np.random.default_rng(key_count)
    keys = rng.integers(key_count, size=600)
    scores = (keys[:, None] % 50 + rng.integers(3, size=(600, 2))).astype("float32")
    top, other = kernels.TopScores(5, 2), kernels.TopScores(5, 2)
    for start, target in ((400, top), (0, other), (200, top)):
        target.add(scores[start : start + 200], start, keys[start : start + 200])
    top.merge(other)
    for column, indices in zip(scores.T, top.indices, strict=True):
        order = np.argsort(-column, kind="stable")
        np.testing.assert_equal(indices, order[np.sort(np.unique(keys[order], return_index=True)[1])][:5])
