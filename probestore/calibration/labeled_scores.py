"""Columns of scores with their flags, searched together on the device that holds them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from probestore import kernels
from probestore.kernels import ThresholdCounts
from probestore.probes.validation import to_outcomes


@dataclass(frozen=True, eq=False)
class LabeledScores:
    """`scores` is [columns, rows], finite or -inf. `flags` is boolean, with that shape or [rows].

    Both are arrays, or tensors on one GPU. A search returns arrays [queries, columns], and its errors are the rows
    whose flag is false.
    """

    scores: Any
    flags: Any

    @staticmethod
    def from_column(scores: Any, flags: Any, flags_name: str = "correct") -> LabeledScores:
        scores, flags = to_outcomes(scores, flags, flags_name)
        return LabeledScores(scores[None], flags)

    @staticmethod
    def from_columns(scores: Any, flags: Any, flags_name: str = "correct") -> LabeledScores:
        return LabeledScores(*to_outcomes(scores, flags, flags_name, ("columns", "rows")))

    @property
    def column_count(self) -> int:
        return self.scores.shape[0]

    @property
    def row_count(self) -> int:
        return self.scores.shape[1]

    def get_column(self, index: int) -> tuple[Any, Any]:
        """One column's scores and flags."""
        return self.scores[index], self.flags[index] if self.flags.ndim == 2 else self.flags

    def take_columns(self, indices: Sequence[int]) -> LabeledScores:
        """`indices` are distinct and ascending."""
        if len(indices) == self.column_count:
            return self
        indices = list(indices)
        return LabeledScores(self.scores[indices], self.flags[indices] if self.flags.ndim == 2 else self.flags)

    def take_rows(self, rows: Any) -> LabeledScores:
        """`rows` is a mask or an array of indices."""
        if self.column_count == 1:  # A mask is applied over twice as fast to a one-dimensional array.
            scores, flags = self.get_column(0)
            return LabeledScores(scores[rows][None], flags[rows])
        return LabeledScores(self.scores[:, rows], self.flags[..., rows])

    def count_at_thresholds(self, thresholds: Any) -> ThresholdCounts:
        """`thresholds` is [queries], or [queries, columns] to give each column its own."""
        return kernels.counts_at(*self._transpose(), thresholds)

    def count_at_ranks(self, ranks: Any) -> ThresholdCounts:
        return kernels.kth_highest(*self._transpose(), ranks)

    def count_finite_rows(self) -> ThresholdCounts:
        """The rows with a finite score, and the errors among them, as [columns]."""
        return self.count_at_thresholds(np.finfo(f"f{self.scores.itemsize}").min)

    def find_lowest_thresholds(self, target: float) -> ThresholdCounts:
        """The paper's Eq. 3, as [columns]."""
        return kernels.lowest_threshold(*self._transpose(), target)

    def _transpose(self) -> tuple[Any, Any]:
        return self.scores.T, self.flags.T if self.flags.ndim == 2 else self.flags
