"""Exact threshold searches: each equals its sort-based definition, bit for bit.

`scores` is [rows] or [rows, columns], as an array, a list or a tensor on any device. `correct` is boolean, [rows] or
the shape of `scores`. Results are NumPy values with the shape of the levels asked for, then the columns.
Thresholds are float64, which holds any score exactly. A NaN score is an error.
"""

from typing import Any

from probestore.kernels.columns import ScoreColumns
from probestore.kernels.queries import ThresholdCounts


def conformal_quantile(scores: Any, alpha: Any) -> Any:
    """The ceil((rows + 1)(1 - alpha))-th lowest score, or inf where there are too few rows (Eq. 1)."""
    return ScoreColumns(scores, None).conformal_quantile(alpha)


def lowest_threshold(scores: Any, correct: Any, target: Any) -> ThresholdCounts:
    """The lowest score such that at least `target` of the rows at or above it are correct (Eq. 3).

    Where there is none, the threshold is inf and no rows are counted.
    """
    return ScoreColumns(scores, correct).lowest_threshold(target)


def kth_highest(scores: Any, correct: Any, ranks: Any) -> ThresholdCounts:
    """The k-th highest score for each k in `ranks`, from 1. Its ties are counted too, so `n_rows` may exceed k."""
    return ScoreColumns(scores, correct).kth_highest(ranks)


def counts_at(scores: Any, correct: Any, thresholds: Any) -> ThresholdCounts:
    """The rows at or above each threshold, and the errors among them. [levels, columns] gives each column its own."""
    return ScoreColumns(scores, correct).counts_at(thresholds)
