import numpy as np
import pytest

from probestore.calibration.multi_exit import FALLBACK_ALPHA_WEIGHT, THRESHOLDS, ExitScores, select_exit_policy
from testing.simulated_exits import (
    EXIT_SAVINGS,
    measure_miss_rates,
    simulate_correlated_exits,
    simulate_improving_exits,
)


def test_sums_equal_a_loop_over_rows():
    exit_scores = simulate_improving_exits(np.random.default_rng(0), 300)
    exit_scores = ExitScores(exit_scores.scores.round(1), exit_scores.correct)
    (correct_counts,) = exit_scores.sum_at_exits(THRESHOLDS, exit_scores.correct)
    for threshold, correct_count in zip(THRESHOLDS, correct_counts, strict=True):
        first_exits = [
            next((exit_index for exit_index in range(3) if row[exit_index] >= threshold), -1)
            for row in exit_scores.scores.T
        ]
        assert exit_scores.find_first_exits(threshold).tolist() == first_exits
        assert correct_count == sum(
            exit_scores.correct[exit_index, row] for row, exit_index in enumerate(first_exits) if exit_index >= 0
        )


def test_the_joint_guarantee_holds_where_separate_certificates_fail():
    rates = measure_miss_rates(simulate_correlated_exits, trial_count=100, row_count=1000)
    assert rates["joint: missed"] <= 0.1 + 3 * 0.03 and rates["joint: saved"] > 0.5
    assert rates["one by one: missed"] > 0.5


def test_later_exits_are_selected_only_if_they_save_more():
    exit_scores = simulate_improving_exits(np.random.default_rng(0), 1000)
    savings = np.broadcast_to(EXIT_SAVINGS, exit_scores.scores.shape)
    policy = select_exit_policy(exit_scores, savings, 1000)
    assert np.isfinite(policy.offsets[1:]).any() and policy.sequence.alpha_weights.sum() == pytest.approx(
        1 - FALLBACK_ALPHA_WEIGHT
    )
    assert select_exit_policy(ExitScores(exit_scores.scores, np.ones_like(exit_scores.correct)), savings, 1000) is None
