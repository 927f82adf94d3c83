import json
from dataclasses import asdict

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import precision_score, recall_score, roc_auc_score

from probestore.probes import (
    Estimate,
    alarm_metrics,
    auroc,
    calibrate,
    coverage_merit,
    operating_point,
    paired_difference,
    plan_candidates,
    proportion,
    recall_merit,
    tradeoff_curve,
)
from testing.simulated_cases import build_smooth_distribution


@pytest.mark.parametrize(("successes", "rows"), [(0, 10), (10, 10), (37, 120)])
def test_intervals_are_exact(successes, rows):
    estimate = proportion(successes, rows)
    assert (estimate.low, estimate.high) == pytest.approx(tuple(binomtest(successes, rows).proportion_ci()))


def test_consistency_is_undefined_without_selected_rows():
    point = operating_point([1, np.inf], [True, False], np.inf)
    assert (point.coverage.value, point.consistency) == (0, Estimate(None, 0, 1, 0))


def test_the_curve_keeps_ties_together_and_is_json():
    curve = tradeoff_curve([3, 2, 2, 1, -np.inf], [True, True, False, False, True])
    actual = [(point.threshold, point.coverage.value, point.consistency.value) for point in curve]
    assert actual == [(3, 0.2, 1), (2, 0.6, 2 / 3), (1, 0.8, 0.5)]
    json.dumps([asdict(point) for point in curve], allow_nan=False)


def test_alarm_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    positive = rng.random(300) < 0.2
    scores = np.round(rng.normal(size=300) + positive)
    metrics = alarm_metrics(scores, positive, 1.0)
    assert metrics.precision.value == precision_score(positive, scores >= 1)
    assert metrics.recall.value == recall_score(positive, scores >= 1)
    assert metrics.false_alarms.value == (scores[~positive] >= 1).mean()
    assert metrics.auroc == pytest.approx(roc_auc_score(positive, scores))
    assert auroc([1, 2], [True, True]) is None


@pytest.mark.parametrize(("wins", "losses"), [(0.01, 0.002), (0.2, 0.1)])
def test_paired_intervals_cover_the_true_difference(wins, losses):
    rng, is_covered = np.random.default_rng(0), []
    for uniforms in rng.random((1000, 200)):
        estimate = paired_difference(uniforms < 0.6 + wins, (uniforms < 0.6) | (uniforms > 1 - losses))
        is_covered.append(estimate.low <= wins - losses <= estimate.high)
    assert np.mean(is_covered) > 0.93
    assert estimate.high - estimate.low < 5 * np.sqrt((wins + losses + 0.01) / 200)


def test_coverage_merit_predicts_certified_coverage():
    rng, distribution, actual = np.random.default_rng(0), build_smooth_distribution(0.7), []
    for _ in range(100):
        select = distribution.sample(rng, 300)
        certificate = calibrate(*distribution.sample(rng, 600), candidates=plan_candidates(*select, 600))
        actual.append([coverage_merit(*select, 600), distribution.evaluate_threshold(certificate.threshold)[0]])
    merit, certified = np.mean(actual, axis=0)
    assert merit == pytest.approx(certified, abs=0.04)


@pytest.mark.parametrize("merit", [coverage_merit, recall_merit])
def test_merits_rank_probes_even_when_none_would_certify(merit):
    rng = np.random.default_rng(0)
    flags, noise = rng.random(400) < 0.3, rng.normal(size=400)
    merits = [merit(noise + gap * flags, flags, 800) for gap in (0, 0.5, 1, 2, 4)]
    assert (np.diff(merits) > 0).all()
    assert merit([], [], 800) == 0
    assert 0 <= merit(np.ones(50), np.ones(50), 0) <= 1
