"""The theorem, on distributions with known error rates. Each test has a control that violates the guarantee."""

import numpy as np
import pytest
from scipy.special import ndtr, softmax
from scipy.stats import binom

from probestore.probes import calibrate, calibrate_recall, plan_candidates, prediction_sets
from testing.simulated_cases import (
    CASES,
    SimulatedDistribution,
    build_misleading_distribution,
    build_smooth_distribution,
    compute_thresholds,
    evaluate_thresholds,
    sample_trials,
)


def is_miss_rate_valid(misses):
    return np.sum(misses) <= binom.ppf(0.999, len(misses), 0.1)


def check_case(name, row_count, trial_count):
    trials = sample_trials(name, row_count, trial_count, seed=1)
    results = {rule: evaluate_thresholds(trials, thresholds) for rule, thresholds in compute_thresholds(trials).items()}
    assert is_miss_rate_valid(results["certified"][1])
    assert is_miss_rate_valid(results["no select"][1])
    assert name in ("easy", "ties") or not is_miss_rate_valid(results["empirical"][1])
    return results["certified"][0].mean()


@pytest.mark.parametrize(
    ("name", "coverage"),
    [("smooth, hard", 0.22), ("ties", 0.4), ("good, bad, good", 0.6), ("rare class", 0.005)],
)
def test_the_guarantee_holds_with_useful_coverage(name, coverage):
    assert check_case(name, 1000, 150) >= coverage


def test_an_infeasible_target_is_rarely_certified():
    trials = sample_trials("just impossible", 1000, 150, seed=1)
    is_certified = {rule: np.isfinite(thresholds) for rule, thresholds in compute_thresholds(trials).items()}
    assert is_miss_rate_valid(is_certified["certified"]) and is_miss_rate_valid(is_certified["no select"])
    assert is_certified["empirical"].mean() > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("row_count", "trial_count"), [(100, 500), (1000, 500), (25_000, 100)])
def test_the_guarantee_holds_in_every_case(name, row_count, trial_count):
    check_case(name, row_count, trial_count)


def compute_burst_error_rates(quantiles):
    """Consistency falls just below the target periodically, so each period can cause a false certificate."""
    return (quantiles * 12 % 1 > 0.898).astype(float)


ADVERSARIAL_DISTRIBUTIONS = {
    "bursts": build_misleading_distribution(compute_burst_error_rates),
    "tied bursts": SimulatedDistribution(
        lambda quantiles: -2 * (quantiles * 12 // 1) - compute_burst_error_rates(quantiles), compute_burst_error_rates
    ),
    "ties, all just short": SimulatedDistribution(
        lambda quantiles: -(quantiles * 7 // 1), lambda quantiles: np.full_like(quantiles, 0.1001)
    ),
}


@pytest.mark.parametrize("name", ADVERSARIAL_DISTRIBUTIONS)
def test_the_guarantee_holds_on_adversarial_distributions_with_a_mismatched_sequence(name):
    rng, distribution = np.random.default_rng(0), ADVERSARIAL_DISTRIBUTIONS[name]
    sequence = plan_candidates(*build_smooth_distribution(0.5).sample(rng, 300), 600)
    samples = [distribution.sample(rng, 600) for _ in range(400)]
    for settings in (
        {},
        {"candidates": sequence},
        {"candidates": distribution.compute_scores(np.linspace(0.01, 0.99, 50))},
    ):
        assert is_miss_rate_valid(
            [distribution.evaluate_threshold(calibrate(*sample, **settings).threshold)[1] for sample in samples]
        )
    assert not is_miss_rate_valid(
        [distribution.evaluate_threshold(calibrate(*sample, rule="empirical").threshold)[1] for sample in samples]
    )


def test_row_order_does_not_bias_the_tie_breaking():
    rng, distribution, misses = np.random.default_rng(0), ADVERSARIAL_DISTRIBUTIONS["ties, all just short"], []
    for _ in range(200):
        scores, correct = distribution.sample(rng, 600)
        order = np.argsort(~correct)
        misses.append(calibrate(scores[order], correct[order]).can_act)
    assert is_miss_rate_valid(misses)


def test_correlated_rows_need_their_groups():
    rng, distribution = np.random.default_rng(0), build_smooth_distribution(0.6)
    samples = [distribution.sample_groups(rng, 1500) for _ in range(300)]
    assert is_miss_rate_valid(
        [
            distribution.evaluate_threshold(calibrate(*outcomes, groups=groups).threshold)[1]
            for *outcomes, groups in samples
        ]
    )
    assert not is_miss_rate_valid(
        [distribution.evaluate_threshold(calibrate(*outcomes).threshold)[1] for *outcomes, _ in samples]
    )


@pytest.mark.parametrize("step", [1e-9, 0.1])
def test_certified_recall_holds_and_empirical_recall_does_not(step):
    rng = np.random.default_rng(0)
    samples = [(rng.normal(size=1000) // step * step, rng.random(1000) < 0.1) for _ in range(400)]
    certified, empirical = (
        ndtr(-np.array([calibrate_recall(*sample, rule=rule).threshold for sample in samples]))
        for rule in ("certified", "empirical")
    )
    assert is_miss_rate_valid(certified < 0.9)
    assert certified.mean() < 0.95
    assert not is_miss_rate_valid(empirical < 0.9)


def test_sets_cover_exchangeable_rows_and_not_shifted_ones():
    rng, coverages = np.random.default_rng(0), []
    for _ in range(300):
        probabilities = softmax(2 * rng.normal(size=(129, 4)), axis=1)
        labels = rng.multinomial(1, probabilities).argmax(1)
        sets = prediction_sets(probabilities[:29], labels[:29], probabilities[29:], alpha=0.1)
        coverages.append([sets[np.arange(100), labels[29:]].mean(), sets[:, 0].mean()])
    exchangeable, shifted = np.mean(coverages, axis=0)
    assert exchangeable == pytest.approx(0.9, abs=0.014)  # four standard errors
    assert shifted < 0.7
