"""Reads the rows for the solver in csrc/fit, without a copy: in memory, in a mapped file or on a GPU."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from probestore import _core
from probestore.kernels.arrays import allocate_empty, is_on_gpu, to_device_of, to_host
from probestore.kernels.launch import launch
from probestore.kernels.runtime import get_thread_count

# From this many logits, arithmetic costs more than reading, so each training set is multiplied alone.
_MIN_SEPARATE_PASS_OUTPUTS = 4


class FeatureStatistics(NamedTuple):
    """Float32 statistics of the rows, with which the solver standardises them on the fly."""

    center: NDArray  # [width]
    means: NDArray  # [masks, width], of the rows less the center
    inverse_scales: NDArray  # [masks, width], 0 for a constant channel
    directions: NDArray  # [rank, width]: the leading ones of the correlation matrix
    variances: NDArray  # [rank], ascending


class LbfgsBatch:
    """Logistic regressions on `acts`, one for each row of `weights` and each of the ascending `c_values`.

    A row with no weight in any of them is never read. The compiled solver finds the arrays here by name.
    """

    def __init__(
        self,
        acts: Any,
        labels: NDArray,
        outputs: int,
        weights: NDArray,
        c_values: NDArray,
        statistics: FeatureStatistics,
    ) -> None:
        count, width = statistics.means.shape
        self._uses_separate_passes = outputs >= _MIN_SEPARATE_PASS_OUTPUTS and not is_on_gpu(acts)
        used_rows = [np.flatnonzero(mask) for mask in (weights if self._uses_separate_passes else [weights.any(0)])]
        length = max(map(len, used_rows))
        rows = np.stack([np.pad(mask_rows, (0, length - len(mask_rows)), "edge") for mask_rows in used_rows])
        padding = np.arange(length) >= np.array([[len(mask_rows)] for mask_rows in used_rows])
        self._acts, self._rows = acts, to_device_of(acts, "rows", rows, "int64")
        self._center = to_device_of(acts, "center", statistics.center, "float32")
        self.weights = np.ascontiguousarray(np.take_along_axis(weights, rows, 1) * ~padding, np.float32)
        self.labels = np.ascontiguousarray(np.broadcast_to(labels[rows], self.weights.shape), np.float32)
        self.c_values = c_values
        self.center, self.means, self.inverse_scales, self.directions, self.variances = statistics
        self.probes, self.sums = np.zeros((2, count, outputs, width), np.float32)
        self.shifts, self.residuals = np.zeros((2, count, outputs, length), np.float32)
        self.bias = np.zeros((count, outputs), np.float32)
        self.solved_probes = np.zeros((count, len(c_values), outputs, width), np.float32)
        self.solved_bias = np.zeros((count, len(c_values), outputs), np.float32)

    def solve(self) -> int:
        """Fills `solved_probes` and `solved_bias`. Returns the number of solvers that did not converge."""
        return _core.solve_lbfgs(self, get_thread_count())

    def score_rows(self, unfinished: list[int]) -> None:
        for rows, solver_indices in self._iterate_passes(unfinished):
            probes, bias = self._upload(self.probes[solver_indices]), self._upload(self.bias[solver_indices]).ravel()
            logits = allocate_empty(self._acts, (len(rows), len(bias)), "float32")
            launch(_core.score, self._acts, probes, bias, rows, None, logits)
            self.shifts[solver_indices] = to_host("logits", logits.T).reshape(-1, *self.shifts.shape[1:])

    def sum_rows(self, unfinished: list[int]) -> None:
        for rows, solver_indices in self._iterate_passes(unfinished):
            residuals = self._upload(self.residuals[solver_indices])
            sums = allocate_empty(self._acts, (len(residuals), len(self.center)), "float32")
            launch(_core.sum_rows, self._acts, rows, self._center, residuals, sums)
            self.sums[solver_indices] = to_host("sums", sums).reshape(-1, *self.sums.shape[1:])

    def _iterate_passes(self, unfinished: list[int]) -> Iterator[tuple[Any, Any]]:
        if self._uses_separate_passes:
            yield from ((self._rows[index], index) for index in unfinished)
        else:
            yield self._rows[0], unfinished

    def _upload(self, values: NDArray) -> Any:
        return to_device_of(self._acts, "values", values.reshape(-1, values.shape[-1]), "float32")
