"""The k highest scores of each column, over batches and shards that arrive in any order."""

from typing import Any

import numpy as np

from probestore.errors import InvalidInputError
from probestore.kernels.arrays import is_on_gpu, to_host, to_score_matrix
from probestore.kernels.queries import make_nan_error

GROUPS_PER_RESULT = 4


class TopScores:
    """`scores` (float32) and `indices` (int64) are [columns, min(k, keys seen)], from the highest score down.

    Of equal scores, the lower index comes first, so the result does not depend on the order of `add` and `merge`.
    Of rows with equal keys, each column keeps only the first. It can be pickled, and belongs to one thread at a time.
    """

    def __init__(self, k: int, column_count: int) -> None:
        if not isinstance(k, int | np.integer) or k < 1:
            raise InvalidInputError(f"k must be a positive integer, not {k!r}")
        self.k = int(k)
        self.scores, self.indices = np.empty((column_count, 0), np.float32), np.empty((column_count, 0), np.int64)
        self._keys = self.indices

    def add(self, scores: Any, indices: Any, keys: Any = None) -> None:
        """Adds float32 [rows, columns] on any device. `indices` is each row's, or the first of consecutive ones.

        `keys` are integers that mark duplicate rows, and are the indices by default.
        """
        scores = to_score_matrix(scores, len(self.scores))
        indices = _to_row_integers("indices", indices, len(scores))
        keys = indices if keys is None else _to_row_integers("keys", keys, len(scores))
        if not len(scores):
            return
        thresholds = self.scores[:, -1] if self.scores.shape[1] == self.k else np.full(len(self.scores), -np.inf, "f4")
        select = _select_on_gpu if is_on_gpu(scores) else _select_on_cpu
        duplicate_count = int((np.diff(np.sort(keys)) == 0).sum())
        positions, values = select(scores, thresholds, self.k + duplicate_count)
        if nan_count := int(np.isnan(values).sum()):
            raise make_nan_error(nan_count, len(scores) * len(self.scores))
        rows, columns = np.divmod(positions, len(self.scores))
        self._insert(columns, values, indices[rows], keys[rows])

    def merge(self, other: TopScores) -> None:
        if (other.k, len(other.scores)) != (self.k, len(self.scores)):
            expected, actual = (f"k={top.k} and {len(top.scores)} columns" for top in (self, other))
            raise InvalidInputError(f"other must have {expected}, not {actual}")
        self._insert(other._get_columns(), other.scores.ravel(), other.indices.ravel(), other._keys.ravel())

    def _get_columns(self) -> np.ndarray:
        return np.arange(len(self.scores)).repeat(self.scores.shape[1])

    def _insert(self, columns: np.ndarray, values: np.ndarray, indices: np.ndarray, keys: np.ndarray) -> None:
        columns, values = np.append(self._get_columns(), columns), np.append(self.scores, values)
        indices, keys = np.append(self.indices, indices), np.append(self._keys, keys)
        order = np.lexsort((indices, -values, columns))
        key_ranks = np.unique(keys, return_inverse=True)[1]
        order = order[np.sort(np.unique((columns * len(keys) + key_ranks)[order], return_index=True)[1])]
        edges = columns[order].searchsorted(np.arange(len(self.scores) + 1))
        retained_indices = order[edges[:-1, None] + np.arange(np.diff(edges).min(initial=min(self.k, len(order))))]
        self.scores, self.indices, self._keys = (
            values[retained_indices],
            indices[retained_indices],
            keys[retained_indices],
        )


def _to_row_integers(name: str, values: Any, row_count: int) -> np.ndarray:
    array = to_host(name, values)
    if array.dtype.kind not in "iu" or array.shape not in ((), (row_count,)):
        actual = f"{array.dtype} of shape {list(array.shape)}"
        raise InvalidInputError(f"{name} must be one integer or {row_count} of them, not {actual}")
    return array.astype(np.int64, copy=False) if array.ndim else int(array) + np.arange(row_count)


# Each returns the flat positions and the values of candidates: every NaN, and every score that reaches both its
# column's threshold and the k-th highest of the maxima of disjoint groups of rows.


def _select_on_cpu(scores: np.ndarray, thresholds: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    group_count = min(GROUPS_PER_RESULT * k, len(scores))
    if group_count >= k:
        maxima = scores[: len(scores) - len(scores) % group_count].reshape(-1, group_count, scores.shape[1]).max(0)
        thresholds = np.fmax(thresholds, np.sort(maxima, 0)[-k])
    positions = np.flatnonzero(~(scores < thresholds))
    return positions, scores.ravel()[positions]


def _select_on_gpu(scores: Any, thresholds: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    group_count, device_thresholds = min(GROUPS_PER_RESULT * k, len(scores)), scores.new_tensor(thresholds)
    if group_count >= k:
        maxima = scores[: len(scores) - len(scores) % group_count].reshape(-1, group_count, scores.shape[1]).amax(0)
        device_thresholds = device_thresholds.fmax(maxima.sort(0).values[-k])
    positions = (~(scores < device_thresholds)).ravel().nonzero()[:, 0]
    return to_host("positions", positions), to_host("scores", scores.ravel()[positions])
