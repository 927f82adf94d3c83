"""Exact binomial tails, and the error counts and sample sizes that follow from them."""

import math
from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import betainc, ndtri

from probestore.probes.validation import validate_fractions


def compute_delta(confidence: float) -> float:
    """1 - confidence, computed on the decimal that the user wrote."""
    return float(1 - Fraction(str(confidence)))


def compute_p_value(error_counts: ArrayLike, row_counts: ArrayLike, target: float) -> NDArray[np.float64]:
    """The probability of at most `error_counts` errors, if each row is correct with probability `target`."""
    error_counts = np.asarray(error_counts)
    correct_counts = np.asarray(row_counts) - error_counts
    return np.where(correct_counts > 0, betainc(np.maximum(correct_counts, 1), error_counts + 1, target), 1.0)


def approximate_critical_error_rate(row_counts: NDArray, target: float, significance_level: float) -> NDArray:
    """The highest observed error rate that passes the test, by the normal approximation."""
    return 1 - target + ndtri(significance_level) * np.sqrt(target * (1 - target) / row_counts)


def compute_critical_error_count(row_counts: ArrayLike, target: float, significance_level: float) -> NDArray[np.int64]:
    """The highest error count whose p-value is at most `significance_level`, or -1 if there is none."""
    row_counts = np.asarray(row_counts, dtype=np.int64)
    estimate = row_counts * approximate_critical_error_rate(np.maximum(row_counts, 1), target, significance_level)
    counts = np.clip(np.floor(estimate), -1, row_counts - 1).astype(np.int64)

    def is_significant(error_counts: NDArray) -> NDArray[np.bool_]:
        return compute_p_value(error_counts, row_counts, target) <= significance_level

    while (is_too_high := (counts >= 0) & ~is_significant(np.maximum(counts, 0))).any():
        counts = counts - is_too_high
    while (is_too_low := is_significant(counts + 1)).any():
        counts = counts + is_too_low
    return counts


def compute_min_sample_size(target: float, significance_level: float) -> int:
    """The smallest row count that passes at `significance_level` with no error."""
    row_count = max(1, math.floor(math.log(significance_level) / math.log(target)))
    return row_count + int(compute_p_value(0, row_count, target) > significance_level)


def rows_needed(target: float = 0.9, confidence: float = 0.9) -> int:
    """The smallest calibration set that can be certified: every row selected and correct. Recall counts positive rows.

    Args:
        target: The consistency or recall to certify.
        confidence: The probability with which the certificate must hold.

    Raises:
        InvalidInputError: An argument is not above 0 and below 1.

    Example:
        rows_needed(0.99, 0.95)  # 299
    """
    validate_fractions(target=target, confidence=confidence)
    return compute_min_sample_size(target, compute_delta(confidence))
