"""Figures of merit for model selection on the select rows. Higher is better.

A threshold's empirical coverage on a few hundred rows depends on two or three errors, so the maximum over many probes
is dominated by noise. These estimates use every row.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import betainc, ndtr

from probestore.calibration.binomial import approximate_critical_error_rate, compute_critical_error_count, compute_delta
from probestore.calibration.error_curve import fit_error_curves
from probestore.calibration.labeled_scores import LabeledScores
from probestore.kernels.arrays import to_device_of
from probestore.probes.array_ops import get_array_module, sort_by_flag
from probestore.probes.validation import to_outcomes, validate_fractions

# The weight of overall accuracy, which orders probes that would all cover every row, or none.
_TIE_BREAK_WEIGHT = 0.01


def coverage_merit(
    scores: ArrayLike, correct: ArrayLike, rows: int, target: float = 0.9, confidence: float = 0.9
) -> float:
    """Estimate the fraction of requests that `calibrate` would certify.

    Args:
        scores: The select rows' scores, [rows]. CUDA scores stay on their device.
        correct: Whether acting on each of those rows is correct.
        rows: The number of calibration rows.
        target: As in `calibrate`.
        confidence: As in `calibrate`.

    Raises:
        InvalidInputError: A score is NaN, the shapes differ, or `target` or `confidence` is out of range.

    Example:
        merit = coverage_merit(margins, is_correct, rows=900)
    """
    scores, correct = to_outcomes(scores, correct)
    return float(estimate_coverage(scores[None], correct, rows, target, confidence)[0])


def recall_merit(
    scores: ArrayLike, positive: ArrayLike, rows: int, target: float = 0.9, confidence: float = 0.9
) -> float:
    """Estimate the fraction of negative requests that would stay below the threshold of `calibrate_recall`.

    `positive` marks the select rows that must be detected. The other arguments and the errors are `coverage_merit`'s.

    Example:
        merit = recall_merit(probe.margin_for(x, 1), y == "unsafe", rows=900)
    """
    scores, positive = to_outcomes(scores, positive, "positive")
    return float(estimate_specificity(scores[None], positive, rows, target, confidence)[0])


def estimate_coverage(
    scores: Any, correct: Any, row_count: int, target: float = 0.9, confidence: float = 0.9
) -> NDArray[np.float64]:
    """`coverage_merit` of each column of `scores` [columns, rows]. `correct` has that shape, or [rows]."""
    validate_fractions(target=target, confidence=confidence)
    columns, delta = LabeledScores.from_columns(scores, correct), compute_delta(confidence)
    merits = np.zeros(columns.column_count)
    for index, curve in fit_error_curves(columns).items():
        rates, variances = curve.estimate_error_rates()
        selected_counts = np.maximum(curve.coverage * row_count, 1)
        critical_rates = approximate_critical_error_rate(selected_counts, target, delta)
        standard_errors = np.sqrt(rates * (1 - rates) / selected_counts + variances + 1e-12)
        pass_probabilities = ndtr((critical_rates - rates) / standard_errors)
        selection_probabilities = np.maximum.accumulate(pass_probabilities[::-1])[::-1]
        point_merits = (1 - _TIE_BREAK_WEIGHT) * selection_probabilities + _TIE_BREAK_WEIGHT * (1 - rates)
        merits[index] = np.diff(curve.coverage, prepend=0) @ point_merits
    return merits


def estimate_specificity(
    scores: Any, positive: Any, row_count: int, target: float = 0.9, confidence: float = 0.9
) -> NDArray[np.float64]:
    """`recall_merit` of each column of `scores` [columns, rows]. `positive` has that shape, or [rows]."""
    validate_fractions(target=target, confidence=confidence)
    columns, delta = LabeledScores.from_columns(scores, positive, "positive"), compute_delta(confidence)
    merits, weights_by_count = np.zeros(columns.column_count), {}
    for index in range(columns.column_count):
        positive_scores, negative_scores = sort_by_flag(*columns.get_column(index))
        if not (positive_count := len(positive_scores)) or not len(negative_scores):
            continue
        if positive_count not in weights_by_count:
            expected_count = round(row_count * (positive_count / columns.row_count))
            weights = _compute_threshold_weights(positive_count, expected_count, target, delta)
            weights_by_count[positive_count] = to_device_of(columns.scores, "weights", weights, "float64")
        true_negative_counts = get_array_module(positive_scores).searchsorted(negative_scores, positive_scores)
        merits[index] = float((weights_by_count[positive_count] * true_negative_counts).sum()) / len(negative_scores)
    return merits


def _compute_threshold_weights(positive_count: int, expected_count: int, target: float, delta: float) -> NDArray:
    """The weight of each positive score, ascending, as the threshold that `expected_count` new positives would give."""
    miss_rate = (max(int(compute_critical_error_count(expected_count, target, delta)), 0) + 1) / (expected_count + 2)
    # The threshold is near that quantile of the positives. A wide beta distribution averages many of them.
    weights = np.diff(betainc(1, 1 / miss_rate - 1, np.linspace(0, 1, positive_count + 1)))
    return (1 - _TIE_BREAK_WEIGHT) * weights + _TIE_BREAK_WEIGHT / positive_count
