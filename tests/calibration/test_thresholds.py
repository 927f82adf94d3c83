import json
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from probestore.calibration.binomial import compute_critical_error_count, compute_p_value
from probestore.errors import InvalidInputError
from probestore.probes import Certificate, calibrate, calibrate_recall, plan_candidates, prediction_sets, rows_needed
from testing.simulated_cases import build_smooth_distribution

labeled_rows = st.lists(
    st.tuples(st.sampled_from([-np.inf, -1, 0, 0.5, 1, 2, 3]), st.booleans()), min_size=1, max_size=40
)


def test_p_value_is_the_exact_tail():
    assert compute_p_value(1, 100, 0.97) == pytest.approx(0.195, abs=5e-4)


@pytest.mark.parametrize(("target", "level"), [(0.9, 0.1), (0.999, 0.001), (0.3, 0.6), (0.01, 0.05)])
def test_the_critical_error_count_is_the_highest_that_passes(target, level):
    rows = np.r_[1:300, 10**7]
    critical_counts = compute_critical_error_count(rows, target, level)
    assert (binom.cdf(critical_counts, rows, 1 - target) <= level).all()
    assert (binom.cdf(critical_counts + 1, rows, 1 - target) > level).all()


@pytest.mark.parametrize("function", [calibrate, calibrate_recall])
@pytest.mark.parametrize(("target", "confidence", "min_row_count"), [(0.9, 0.9, 22), (0.99, 0.95, 299)])
def test_rows_needed_is_the_minimum_sample_size(function, target, confidence, min_row_count):
    assert rows_needed(target, confidence) == min_row_count
    for rows in (0, 5, min_row_count - 1):
        uncertified = function(np.arange(rows), np.ones(rows), target, confidence)
        assert (uncertified.threshold, uncertified.more_rows) == (np.inf, min_row_count - rows)
    assert function(np.arange(min_row_count), np.ones(min_row_count), target, confidence).threshold == 0


def test_more_rows_usually_suffices():
    rng, distribution, certified = np.random.default_rng(0), build_smooth_distribution(0.4), []
    for _ in range(100):
        first = calibrate(*distribution.sample(rng, 120))
        if first.more_rows:
            certified.append(calibrate(*distribution.sample(rng, min(120 + first.more_rows, 20_000))).can_act)
    assert len(certified) > 30
    assert 0.5 < np.mean(certified) < 0.95


def test_more_rows_is_none_for_an_infeasible_target():
    rng = np.random.default_rng(0)
    certificate = calibrate(rng.random(500), rng.random(500) < 0.6)
    assert (certificate.can_act, certificate.more_rows) == (False, None)


@given(labeled_rows, st.sampled_from([0.5, 0.7, 0.9]))
def test_empirical_rules_equal_their_definitions(rows, target):
    scores, flags = map(np.array, zip(*rows, strict=True))
    exact_target, levels = Fraction(str(target)), set(scores[np.isfinite(scores)])
    consistent_thresholds = [
        threshold
        for threshold in levels
        if flags[scores >= threshold].sum() >= exact_target * int((scores >= threshold).sum())
    ]
    assert calibrate(scores, flags, target, rule="empirical").threshold == min(consistent_thresholds, default=np.inf)
    detecting_thresholds = [
        threshold
        for threshold in levels
        if flags.any() and flags[scores >= threshold].sum() >= exact_target * int(flags.sum())
    ]
    assert calibrate_recall(scores, flags, target, rule="empirical").threshold == max(
        detecting_thresholds, default=np.inf
    )


@given(labeled_rows)
def test_a_certified_threshold_passes_its_own_test_with_all_its_ties(rows):
    scores, correct = map(np.array, zip(*rows * 5, *[(4, True)] * 100, strict=True))  # The rows at 4 always pass.
    for candidates in (None, [0, 1, 2, 4], plan_candidates(scores, correct, len(scores), 0.5)):
        certificate = calibrate(scores, correct, 0.5, candidates=candidates)
        is_selected = certificate.acts_on(scores)
        assert (certificate.counted, certificate.errors) == (is_selected.sum(), (is_selected & ~correct).sum())
        assert certificate.counted >= 100
        assert binom.cdf(certificate.errors, certificate.counted, 0.5) <= 0.1


def test_a_threshold_never_splits_ties():
    assert calibrate(np.ones(99), np.arange(99) >= 2).counted == 99
    assert not calibrate(np.ones(99), np.arange(99) < 80).can_act


@pytest.mark.parametrize("rule", ["certified", "empirical"])
def test_the_search_continues_below_an_infeasible_interval(rule):
    correct = np.ones(1000, dtype=bool)
    correct[50:90] = False
    assert calibrate(np.linspace(9, 1, 1000), correct, rule=rule).counted == 1000


@pytest.mark.parametrize(("high", "low"), [(50, 40), (1 + 1e-12, 1), (np.inf, 3), (-2, -np.inf)])
def test_scores_are_distinguished_at_any_magnitude(high, low):
    scores = np.repeat([high, low], 100)
    assert calibrate(scores, scores == high).acts_on(scores).tolist() == [True] * 100 + [False] * 100


@pytest.mark.parametrize("rule", ["certified", "empirical"])
def test_minus_infinity_and_nan_are_never_acted_on(rule):
    certificate = calibrate(np.repeat([1, -np.inf], 100), np.ones(200), rule=rule)
    assert certificate.acts_on([1, -np.inf, np.nan]).tolist() == [True, False, False]
    assert not calibrate([1.0], [False], rule=rule).acts_on([np.inf]).any()


def test_a_large_sample_approaches_the_maximum_coverage():
    distribution = build_smooth_distribution(0.4)
    scores, correct = distribution.sample(np.random.default_rng(0), 300_000)
    certificate = calibrate(torch.tensor(scores).float(), torch.tensor(correct))
    assert distribution.evaluate_threshold(certificate.threshold)[0] == pytest.approx(0.395, abs=0.01)


@pytest.mark.parametrize("function", [calibrate, calibrate_recall])
def test_copies_of_a_row_count_once(function):
    certificate = function(np.ones(200), np.ones(200), groups=(row // 20 for row in range(200)))
    assert (certificate.rows, certificate.can_act) == (10, False)


@pytest.mark.parametrize("rows", [3, 50])
def test_certificates_round_trip_through_strict_json(rows):
    certificate = calibrate(np.arange(rows, dtype=np.float32) - 0.1, np.ones(rows), np.float64(0.9))
    assert Certificate.from_dict(json.loads(json.dumps(certificate.to_dict(), allow_nan=False))) == certificate
    with pytest.raises(InvalidInputError, match="not a saved certificate"):
        Certificate.from_dict({"threshold": 1.0})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scores": [1, np.nan]}, "NaN at index 1"),
        ({"scores": [[1, 2]]}, "scores must"),
        ({"correct": [True]}, "each of the 2 rows"),
        ({"correct": [0.5, 1]}, "true and false"),
        ({"correct": [None, True]}, "true and false"),
        ({"target": 90}, "target"),
        ({"confidence": 1.0}, "confidence"),
        ({"rule": "exact"}, "rule"),
        ({"groups": ["a"]}, "groups"),
        ({"candidates": [np.nan]}, "candidates"),
    ],
)
def test_invalid_input_is_named(change, message):
    with pytest.raises(InvalidInputError, match=message):
        calibrate(**{"scores": [1, 2], "correct": [True, False]} | change)


@pytest.mark.parametrize(("rows", "set_count"), [(0, 20), (8, 20), (9, 9), (19, 18)])
def test_sets_use_the_exact_rank(rows, set_count):
    probabilities = 1 - np.arange(1, 21)[:, None] / 32
    assert prediction_sets(probabilities[:rows], np.zeros(rows, dtype=int), probabilities, alpha=0.1).sum() == set_count


def test_outcomes_with_no_class_count_as_misses():
    probabilities = np.tile([0.9, 0.1], (19, 1))
    assert prediction_sets(probabilities, [0] * 18 + [-1], probabilities[:1]).tolist() == [[True, False]]
    assert prediction_sets(probabilities, [0] * 17 + [-1] * 2, probabilities[:1]).tolist() == [[True, True]]
    with pytest.raises(InvalidInputError, match="column indices"):
        prediction_sets(probabilities, [2] * 19, probabilities)
