"""The four searches as integer queries, which every back end answers in the same form."""

from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from probestore.errors import InvalidInputError
from probestore.kernels.arrays import to_host
from probestore.kernels.keys import encode_thresholds
from probestore.kernels.levels import ConsistencyRule, parse_levels


class QueryKind(IntEnum):
    """What a row of int64 queries holds. csrc/columns/columns.h has the same values."""

    SELECT = 0  # A rank from the top, of which only the score is needed. Rank 0 gives inf.
    RANK = 1  # A rank from the top, from 1.
    THRESHOLD = 2  # A threshold's key: one for all columns, or one for each.
    RULE = 3  # A ConsistencyRule.


class ThresholdCounts(NamedTuple):
    """Thresholds, the rows that score at or above each, and the wrong rows among those."""

    threshold: Any
    n_rows: Any
    n_errors: Any


class SearchableScores:
    """The functions of the same names in probestore.kernels, for a subclass that implements `answer_queries`."""

    n_rows: int
    itemsize: int
    has_labels: bool
    column_shape: tuple[int, ...] = ()

    def answer_queries(self, kind: QueryKind, queries: np.ndarray) -> np.ndarray:
        """int64 [3, queries, columns]: the bits of the float64 threshold, the rows and the errors."""
        raise NotImplementedError

    def conformal_quantile(self, alpha: Any) -> Any:
        ratios, shape = parse_levels("alpha", alpha)
        if (1, 1) in ratios:
            raise InvalidInputError("alpha must be below 1")
        ranks = [(self.n_rows + 1) * numerator // denominator for numerator, denominator in ratios]
        results = self.answer_queries(QueryKind.SELECT, np.array(ranks, np.int64)[:, None])
        return results.view(np.float64).reshape(3, *shape, *self.column_shape)[0]

    def kth_highest(self, ranks: Any) -> ThresholdCounts:
        self._require_labels()
        ranks = to_host("ranks", ranks)
        if ranks.size and not (ranks.dtype.kind in "iu" and ranks.min() >= 1 and ranks.max() <= self.n_rows):
            actual = f"{ranks.min()} to {ranks.max()}"
            raise InvalidInputError(f"ranks must be whole numbers from 1 to {self.n_rows}, not {actual}")
        queries = np.ascontiguousarray(ranks, np.int64).reshape(-1, 1)
        return self._unpack(self.answer_queries(QueryKind.RANK, queries), ranks.shape)

    def counts_at(self, thresholds: Any) -> ThresholdCounts:
        self._require_labels()
        thresholds = to_host("thresholds", thresholds).astype(np.float64, order="C")
        if np.isnan(thresholds).any():
            raise InvalidInputError("thresholds must not be NaN")
        is_per_column = bool(self.column_shape) and thresholds.ndim == 2
        if is_per_column and thresholds.shape[1:] != self.column_shape:
            raise InvalidInputError(f"thresholds must have {self.column_shape[0]} columns, not {thresholds.shape[1]}")
        matrix = thresholds if is_per_column else thresholds.reshape(-1, 1)
        results = self.answer_queries(QueryKind.THRESHOLD, encode_thresholds(matrix, self.itemsize).astype(np.int64))
        results[0] = matrix.view(np.int64)
        return self._unpack(results, thresholds.shape[:1] if is_per_column else thresholds.shape)

    def lowest_threshold(self, target: Any) -> ThresholdCounts:
        self._require_labels()
        ratios, shape = parse_levels("target", target)
        rules = [ConsistencyRule.from_target(ratio, self.n_rows) for ratio in ratios]
        return self._unpack(self.answer_queries(QueryKind.RULE, np.array(rules, np.int64).reshape(-1, 3)), shape)

    def _unpack(self, results: np.ndarray, shape: tuple[int, ...]) -> ThresholdCounts:
        results = results.reshape(3, *shape, *self.column_shape)
        return ThresholdCounts(results.view(np.float64)[0], results[1], results[2])

    def _require_labels(self) -> None:
        if not self.has_labels:
            raise InvalidInputError("correct must say of every row whether it is correct, not None")


def split_columns(scores: Any, correct: Any, kind: QueryKind, queries: np.ndarray) -> Iterator[tuple[Any, Any, Any]]:
    """The scores, labels and queries of each column."""
    if scores.ndim == 1:
        yield scores, correct, queries
        return
    has_column_queries = kind == QueryKind.THRESHOLD and queries.shape[1] > 1
    for index in range(scores.shape[1]):
        column_correct = correct[:, index] if correct is not None and correct.ndim == 2 else correct
        yield scores[:, index], column_correct, queries[:, [index]] if has_column_queries else queries


def make_nan_error(nan_count: int, score_count: int) -> InvalidInputError:
    return InvalidInputError(f"scores must not be NaN, but {nan_count} of {score_count} are")
