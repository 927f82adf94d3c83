"""One certificate for a guard with several exit points.

Every exit's score is mapped to one scale, and a request exits at the first one that reaches a common threshold. Each
threshold is then a complete policy, fixed before calibration, and is tested on all the requests that exit under it.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from probestore.calibration.binomial import approximate_critical_error_rate, compute_delta, compute_p_value
from probestore.calibration.certificate import Certificate, Rule, validate_calibration_settings
from probestore.calibration.error_curve import fit_logistic_posterior
from probestore.calibration.sequences import TestSequence

# The common scale approximates the log-odds of a correct prediction.
THRESHOLDS = np.linspace(9, -7, 161)
_SHIFTS = (0, -1, 1, -2, 2, -4, 4, -math.inf)
_RESERVE_WEIGHT = 0.1
# The fraction of delta that certifies the first exit alone, in case the multi-exit policy fails or saves less.
FALLBACK_ALPHA_WEIGHT = 0.15


@dataclass(frozen=True)
class ExitScores:
    """Arrays are [exits, rows]. The score is -inf where a row finished before the exit point."""

    scores: NDArray
    correct: NDArray[np.bool_]

    def take_rows(self, rows: NDArray) -> ExitScores:
        return ExitScores(self.scores[:, rows], self.correct[:, rows])

    def find_first_exits(self, threshold: float) -> NDArray[np.int64]:
        """The index of each row's exit, or -1."""
        is_selected = self.scores >= np.float64(threshold)
        return np.where(is_selected.any(0), is_selected.argmax(0), -1)

    def sum_at_exits(self, thresholds: NDArray, *arrays: NDArray) -> list[NDArray]:
        """For descending `thresholds`, the sum of each [exits, rows] array over the rows that exit, at their exits."""
        bin_count = len(thresholds) + 1
        # A row takes an exit for the thresholds that its running maximum first reaches there.
        starts = np.searchsorted(-thresholds, -np.maximum.accumulate(self.scores))
        stops = np.vstack([np.full_like(starts[:1], bin_count - 1), starts[:-1]])
        increments = (
            np.bincount(starts.ravel(), array.ravel(), bin_count) - np.bincount(stops.ravel(), array.ravel(), bin_count)
            for array in arrays
        )
        return [np.cumsum(increment)[:-1] for increment in increments]

    def count_exits_and_errors(self, thresholds: NDArray) -> NDArray[np.int64]:
        """[2, thresholds], for descending `thresholds`."""
        return np.round(self.sum_at_exits(thresholds, np.ones(self.scores.shape), ~self.correct)).astype(np.int64)


@dataclass(frozen=True)
class ExitPolicy:
    """An exit's score is its margin * scale + offset. An offset of -inf disables the exit."""

    scales: NDArray
    offsets: NDArray
    sequence: TestSequence


def select_exit_policy(
    exit_scores: ExitScores, savings: NDArray, row_count: int, target: float = 0.9, confidence: float = 0.9
) -> ExitPolicy | None:
    """From select rows, the policy with the highest expected saving once certified on `row_count` other rows.

    None if the first exit alone does as well. `savings` is [exits, rows]: the fraction of a request's mean cost that
    the exit saves. The policy's test sequence leaves FALLBACK_ALPHA_WEIGHT of delta unused.
    """
    exits = zip(exit_scores.scores, exit_scores.correct, strict=True)
    scales, offsets = np.transpose([_fit_log_odds(scores, correct) for scores, correct in exits])

    def evaluate_shifts(shifts: NDArray, alpha_weight: float = 1 - FALLBACK_ALPHA_WEIGHT) -> tuple[float, TestSequence]:
        shifted = replace(exit_scores, scores=exit_scores.scores * scales[:, None] + (offsets + shifts)[:, None])
        delta = alpha_weight * compute_delta(confidence)
        saving, sequence = _estimate_savings(shifted, savings, row_count, target, delta)
        return saving, sequence.scale_alpha(alpha_weight)

    shifts, exit_indices = np.zeros(len(scales)), np.arange(len(scales))
    for exit_index in [*exit_indices[:0:-1]] * 2:  # two rounds of coordinate ascent
        candidates = (np.where(exit_indices == exit_index, shift, shifts) for shift in _SHIFTS)
        shifts = max(candidates, key=lambda candidate: evaluate_shifts(candidate)[0])
    saving, sequence = evaluate_shifts(shifts)
    single_exit_saving, _ = evaluate_shifts(np.where(exit_indices == 0, 0, -np.inf), 1)
    # Tuning biases `saving` upwards by about the sampling error of the select rows.
    sampling_error = 1 / math.sqrt(max(1, exit_scores.scores.shape[1]))
    return ExitPolicy(scales, offsets + shifts, sequence) if saving > single_exit_saving + sampling_error else None


def calibrate_exits(
    exit_scores: ExitScores,
    target: float = 0.9,
    confidence: float = 0.9,
    rule: Rule = "certified",
    sequence: TestSequence | None = None,
) -> Certificate:
    """The lowest common threshold at which at least `target` of exits are correct. Rows must be independent.

    Without `sequence`, the certified rule builds one from a quarter of the rows, which are not tested.
    """
    validate_calibration_settings(target, confidence, rule)
    if sequence is None:
        row_count = exit_scores.scores.shape[1]
        holdout_count = row_count // 4 if rule == "certified" else 0
        holdout_rows, tested_rows = np.split(np.random.default_rng(0).permutation(row_count), [holdout_count])
        sequence = plan_exit_thresholds(exit_scores.take_rows(holdout_rows), len(tested_rows), target, confidence)
        exit_scores = exit_scores.take_rows(tested_rows)
    counts = exit_counts, error_counts = exit_scores.count_exits_and_errors(sequence.candidates)
    if rule == "certified":
        is_passed = sequence.run_tests(compute_p_value(error_counts, exit_counts, target), compute_delta(confidence))
    else:
        is_passed = (exit_counts > 0) & ((exit_counts - error_counts) / exit_counts.clip(min=1) >= target)
    uncertified = Certificate(math.inf, "consistency", rule, target, confidence, exit_scores.scores.shape[1], 0, 0)
    return apply_lowest_threshold(uncertified, sequence.candidates[is_passed], counts[:, is_passed])


def apply_lowest_threshold(uncertified: Certificate, thresholds: NDArray, counts: NDArray) -> Certificate:
    """`uncertified` with the last of the passed `thresholds`, if any, and its exit and error `counts`."""
    if not len(thresholds):
        return uncertified
    exit_count, error_count = counts[:, -1].tolist()
    return replace(uncertified, threshold=float(thresholds[-1]), counted=exit_count, errors=error_count)


def plan_exit_thresholds(holdout: ExitScores, row_count: int, target: float, confidence: float) -> TestSequence:
    """The test sequence for `row_count` other rows, assuming only that an earlier exit saves more."""
    exit_count, holdout_count = holdout.scores.shape
    savings = np.linspace(1, 0, exit_count, endpoint=False)[:, None] * np.ones(holdout_count)
    return _estimate_savings(holdout, savings, row_count, target, compute_delta(confidence))[1]


def _fit_log_odds(scores: NDArray, correct: NDArray) -> tuple[float, float]:
    """The scale and offset that map one exit's margins to the log-odds of a correct prediction."""
    is_finite = np.isfinite(scores)
    if not is_finite.any():
        return 1.0, 0.0
    scores, correct = scores[is_finite], correct[is_finite]
    mean, std, ones = scores.mean(), scores.std() or 1.0, np.ones(len(scores))
    (intercept, slope), _ = fit_logistic_posterior(np.column_stack([ones, (scores - mean) / std]), correct, ones)
    scale = max(slope, 0.5) / std
    return scale, intercept - scale * mean


def _estimate_savings(
    exit_scores: ExitScores, savings: NDArray, row_count: int, target: float, delta: float
) -> tuple[float, TestSequence]:
    """The highest expected saving after calibration on `row_count` new rows, and the sequence that achieves it."""
    sample_size = max(1, exit_scores.scores.shape[1])
    exit_counts, error_counts, mean_savings = exit_scores.sum_at_exits(
        THRESHOLDS, np.ones(exit_scores.scores.shape), ~exit_scores.correct, savings / sample_size
    )
    rates, expected_counts = (
        (error_counts + 1) / (exit_counts + 2),
        np.maximum(exit_counts * row_count / sample_size, 1),
    )
    critical_rates = approximate_critical_error_rate(expected_counts, target, delta * (1 - _RESERVE_WEIGHT))
    standard_errors = np.sqrt(rates * (1 - rates) * (1 / expected_counts + 1 / (exit_counts + 2)))
    pass_probabilities = ndtr((critical_rates - rates) / standard_errors)
    # [start, threshold]: the probability that every test between them passes. Adjacent tests are highly correlated.
    is_after_start = np.triu(np.ones((len(THRESHOLDS),) * 2, bool))
    survival = np.minimum.accumulate(np.where(is_after_start, pass_probabilities, 1), axis=1) * is_after_start
    expected_savings = (survival - np.pad(survival[:, 1:], ((0, 0), (0, 1)))).clip(min=0) @ mean_savings
    start, weights = int(expected_savings.argmax()), np.zeros(len(THRESHOLDS))
    weights[start] = 1 - _RESERVE_WEIGHT
    weights[min(start, np.searchsorted(mean_savings, mean_savings[start] / 2))] += _RESERVE_WEIGHT
    return float(expected_savings[start]), TestSequence("threshold", THRESHOLDS, weights)
