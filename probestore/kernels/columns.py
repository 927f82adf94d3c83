"""Columns of scores in this process: chooses the fastest search for their device and shape."""

import math
from typing import Any

import numpy as np

from probestore import _core
from probestore.errors import InvalidInputError
from probestore.kernels.arrays import is_on_gpu, to_device_of
from probestore.kernels.bin_edges import MAX_CUSTOM_EDGES
from probestore.kernels.passes import as_correct, as_scores
from probestore.kernels.queries import QueryKind, SearchableScores, make_nan_error, split_columns
from probestore.kernels.runtime import get_thread_count
from probestore.kernels.sharded import ScorePieces

# Longer columns go to ScorePieces, which has a fixed cost of planning but uses every thread and less memory.
MAX_DIRECT_ROWS = 1 << 21
MAX_DIRECT_SELECT_ROWS = 1 << 28  # for one rank, divided by the threads: ScorePieces needs 4 to match one here
MAX_DIRECT_COUNT_ROWS = 1 << 17  # for a few thresholds, which ScorePieces counts in one vectorized pass


class ScoreColumns(SearchableScores):
    def __init__(self, scores: Any, correct: Any) -> None:
        scores = as_scores(scores)
        shape = tuple(scores.shape)
        if len(shape) not in (1, 2) or shape[1:] == (0,):
            raise InvalidInputError(f"scores must have shape [rows] or [rows, columns], not {list(shape)}")
        if correct is not None:
            correct = to_device_of(scores, "correct", as_correct(correct), "bool")
            if correct.shape != shape[:1] and correct.shape != shape:
                expected = f"{list(shape[:1])} or {list(shape)}" if shape[1:] else list(shape)
                raise InvalidInputError(f"correct must have shape {expected}, not {list(correct.shape)}")
        self.scores, self.correct, self.has_labels = scores, correct, correct is not None
        self.n_rows, self.column_shape, self.itemsize = shape[0], shape[1:], scores.itemsize
        self.column_count = math.prod(self.column_shape)

    def answer_queries(self, kind: QueryKind, queries: np.ndarray) -> np.ndarray:
        results = np.empty((3, len(queries), self.column_count), np.int64)
        if is_on_gpu(self.scores):
            from probestore.kernels.gpu_search import search_on_gpu

            is_valid = search_on_gpu(self.scores, self.correct, kind, queries, results)
        elif self.n_rows <= MAX_DIRECT_COUNT_ROWS or self.n_rows <= self._get_max_direct_rows(kind, len(queries)):
            is_valid = _core.search_columns(self.scores, self.correct, kind, queries, results, get_thread_count())
        else:
            is_valid = None
        if is_valid is None:
            for index, (scores, correct, column_queries) in enumerate(
                split_columns(self.scores, self.correct, kind, queries)
            ):
                results[..., index : index + 1] = ScorePieces.of([(scores, correct)]).answer_queries(
                    kind, column_queries
                )
        elif not is_valid:
            raise make_nan_error(int((self.scores != self.scores).sum()), self.n_rows * self.column_count)
        return results

    def _get_max_direct_rows(self, kind: QueryKind, query_count: int) -> int:
        if kind == QueryKind.SELECT and query_count == 1:
            return MAX_DIRECT_SELECT_ROWS // get_thread_count()
        if kind == QueryKind.THRESHOLD and query_count <= MAX_CUSTOM_EDGES and self.column_count == 1:
            return MAX_DIRECT_COUNT_ROWS
        return MAX_DIRECT_ROWS
