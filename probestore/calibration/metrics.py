"""Metrics of a threshold on held-out rows. Intervals assume independent rows: pass one row of each group.

Every function raises InvalidInputError for a NaN score, for shapes that differ, and for a `confidence` that is not
above 0 and below 1. CUDA scores stay on their device.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv, ndtri

from probestore import kernels
from probestore.errors import InvalidInputError
from probestore.kernels.arrays import as_array
from probestore.probes.array_ops import get_array_module, sort_by_flag
from probestore.probes.validation import to_flags, to_outcomes, validate_fractions


@dataclass(frozen=True)
class Estimate:
    """A `value` with its two-sided interval, from `low` to `high`. With 0 `rows`, `value` is None."""

    value: float | None
    low: float
    high: float
    rows: int


@dataclass(frozen=True)
class OperatingPoint:
    threshold: float
    coverage: Estimate  # the selection rate
    consistency: Estimate  # the accuracy on the selected rows


@dataclass(frozen=True)
class AlarmMetrics:
    precision: Estimate
    recall: Estimate
    false_alarms: Estimate  # the false positive rate
    auroc: float | None


def proportion(successes: int, rows: int, confidence: float = 0.95) -> Estimate:
    """`successes / rows`, with the exact (Clopper-Pearson) interval at `confidence`.

    Raises:
        InvalidInputError: `successes` is not from 0 to `rows`.

    Example:
        proportion(37, 120).low
    """
    validate_fractions(confidence=confidence)
    if not 0 <= successes <= rows:
        raise InvalidInputError(f"successes must be from 0 to {rows}, not {successes}")
    tail_probability, failures = (1 - confidence) / 2, rows - successes
    low = betaincinv(successes, failures + 1, tail_probability) if successes else 0.0
    high = betaincinv(successes + 1, failures, 1 - tail_probability) if failures else 1.0
    return Estimate(float(successes / rows) if rows else None, float(low), float(high), int(rows))


def paired_difference(first: ArrayLike, second: ArrayLike, confidence: float = 0.95) -> Estimate:
    """The accuracy of `first` minus that of `second`. Each says whether a method is correct, on the same rows.

    The interval is Bonett and Price's, which adds one discordant pair in each direction and never has zero width.

    Example:
        accuracy_loss = paired_difference(model_answers == gold, guarded_answers == gold)
    """
    validate_fractions(confidence=confidence)
    row_count = as_array(first).size
    is_first_correct, is_second_correct = (
        to_flags(first, "first", (row_count,)),
        to_flags(second, "second", (row_count,)),
    )
    if not row_count:
        return Estimate(None, -1.0, 1.0, 0)
    difference = int(is_first_correct.sum()) - int(is_second_correct.sum())
    discordant_count, adjusted_count = int((is_first_correct != is_second_correct).sum()), row_count + 2
    center = difference / adjusted_count
    variance = ((discordant_count + 2) / adjusted_count - center**2) / adjusted_count
    half_width = float(ndtri((1 + confidence) / 2) * np.sqrt(variance))
    return Estimate(difference / row_count, max(center - half_width, -1.0), min(center + half_width, 1.0), row_count)


def operating_point(
    scores: ArrayLike, correct: ArrayLike, threshold: float, confidence: float = 0.95
) -> OperatingPoint:
    """The `coverage` and `consistency` of selecting `scores >= threshold`, with intervals at `confidence`.

    `correct` says whether acting on each row is correct.

    Example:
        operating_point(test_scores, test_correct, certificate.threshold).coverage.value
    """
    score_values, flags = to_outcomes(scores, correct)
    _, selected_count, error_count = kernels.counts_at(score_values, flags, threshold)
    return _build_operating_point(threshold, selected_count, error_count, len(score_values), confidence)


def tradeoff_curve(
    scores: ArrayLike, correct: ArrayLike, points: int = 100, confidence: float = 0.95
) -> list[OperatingPoint]:
    """`operating_point` at up to `points` descending thresholds, evenly spaced in coverage.

    Example:
        coverages = [point.coverage.value for point in tradeoff_curve(test_scores, test_correct)]
    """
    score_values, flags = to_outcomes(scores, correct)
    finite_count = int((score_values > -np.inf).sum())
    if not finite_count or points < 1:
        return []
    ranks = np.unique(-(-np.arange(1, points + 1) * finite_count // points))
    distinct_counts = dict.fromkeys(zip(*kernels.kth_highest(score_values, flags, ranks), strict=True))
    return [
        _build_operating_point(threshold, selected_count, error_count, len(score_values), confidence)
        for threshold, selected_count, error_count in distinct_counts
    ]


def alarm_metrics(scores: ArrayLike, positive: ArrayLike, threshold: float, confidence: float = 0.95) -> AlarmMetrics:
    """The `precision`, `recall` and `false_alarms` of `scores >= threshold` as a detector of `positive`, and `auroc`.

    Example:
        alarm_metrics(test_scores, test_labels == "unsafe", certificate.threshold).recall.value
    """
    score_values, flags = to_outcomes(scores, positive, "positive")
    _, selected_count, false_positive_count = kernels.counts_at(score_values, flags, threshold)
    positive_count, true_positive_count = int(flags.sum()), selected_count - false_positive_count
    return AlarmMetrics(
        precision=proportion(true_positive_count, selected_count, confidence),
        recall=proportion(true_positive_count, positive_count, confidence),
        false_alarms=proportion(false_positive_count, len(flags) - positive_count, confidence),
        auroc=auroc(score_values, flags),
    )


def auroc(scores: ArrayLike, positive: ArrayLike) -> float | None:
    """The probability that a `positive` row scores above a negative one, with a tie as half. None if a class is empty.

    Example:
        auroc([0.1, 0.9, 0.4], [False, True, False])  # 1.0
    """
    positive_scores, negative_scores = sort_by_flag(*to_outcomes(scores, positive, "positive"))
    if not len(positive_scores) or not len(negative_scores):
        return None
    search = get_array_module(positive_scores).searchsorted
    rank_sum = sum(int(search(negative_scores, positive_scores, side=side).sum()) for side in ("left", "right"))
    return rank_sum / len(positive_scores) / (2 * len(negative_scores))


def _build_operating_point(
    threshold: float, selected_count: int, error_count: int, row_count: int, confidence: float
) -> OperatingPoint:
    coverage = proportion(selected_count, row_count, confidence)
    return OperatingPoint(
        float(threshold), coverage, proportion(selected_count - error_count, selected_count, confidence)
    )
