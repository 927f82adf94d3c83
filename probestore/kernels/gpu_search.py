"""Searches on CUDA scores that stay on the device: the compiled search for a long column, one batched sort for many.

Each route fills `results` as `SearchableScores.answer_queries` defines it, and returns False if a score is NaN.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from probestore import _core
from probestore.kernels.arrays import to_dlpack
from probestore.kernels.checked_route import CheckedRoute
from probestore.kernels.keys import decode_keys, encode_keys
from probestore.kernels.launch import launch_on_stream
from probestore.kernels.levels import ConsistencyRule
from probestore.kernels.queries import QueryKind, split_columns

MAX_SORTED_ROWS = 1 << 30
MIN_UNBATCHED_ROWS = 1 << 20  # From this length a column fills the device, and a batch gains nothing.
MAX_BATCH_SCORES = 1 << 25


def search_on_gpu(
    scores: Tensor, correct: Tensor | None, kind: QueryKind, queries: np.ndarray, results: np.ndarray
) -> bool | None:
    """None where no route here applies."""
    if not (0 < len(scores) <= MAX_SORTED_ROWS and len(queries)):
        return None
    is_compiled = _core.cuda and (results.shape[2] <= 2 or len(scores) >= MIN_UNBATCHED_ROWS)
    route = COMPILED_SEARCH if is_compiled else BATCHED_SEARCH
    return route.run((scores.device, scores.dtype), scores, correct, kind, queries, results)


def search_each_column(
    scores: Tensor, correct: Tensor | None, kind: QueryKind, queries: np.ndarray, results: np.ndarray
) -> bool:
    if scores.ndim == 2:
        column_results = np.empty((results.shape[2], 3, len(queries), 1), np.int64)
        columns = zip(split_columns(scores, correct, kind, queries), column_results, strict=True)
        is_valid = all(search_each_column(*column[:2], kind, column[2], output) for column, output in columns)
        results[:] = np.moveaxis(column_results[..., 0], 0, -1)
        return is_valid

    def allocate_workspace(word_count: int) -> object:
        return to_dlpack(scores.new_empty(word_count, dtype=torch.int64))

    arrays = scores.contiguous(), None if correct is None else correct.contiguous()
    return launch_on_stream(_core.search_device_column, arrays, kind, queries, results, allocate_workspace)


def search_batched(
    scores: Tensor, correct: Tensor | None, kind: QueryKind, queries: np.ndarray, results: np.ndarray
) -> bool:
    scores = scores.reshape(len(scores), -1).T
    is_wrong = None if correct is None else ~correct.reshape(len(correct), -1).T.expand_as(scores)
    if kind == QueryKind.THRESHOLD:
        thresholds = torch.tensor(-decode_keys(queries.astype(f"i{scores.itemsize}")).T, dtype=scores.dtype)
        device_queries = thresholds.to(scores.device).expand(len(scores), -1)
    else:
        device_queries = torch.tensor(queries[:, 0], device=scores.device).expand(len(scores), -1)
    batch_size = max(MAX_BATCH_SCORES // scores.shape[1], 1)
    for start in range(0, len(scores), batch_size):
        batch = slice(start, start + batch_size)
        negated, order = scores[batch].neg().contiguous().sort()  # searchsorted needs ascending order
        error_counts = None if is_wrong is None else pad(is_wrong[batch].gather(1, order).cumsum(1), (1, 0))
        if kind == QueryKind.THRESHOLD:
            keys = device_queries[batch].contiguous()
            row_counts = torch.searchsorted(negated, keys, right=True)
        else:
            is_rule = kind == QueryKind.RULE
            ranks = _find_feasible_ranks(negated, error_counts, queries) if is_rule else device_queries[batch]
            keys = negated.gather(1, (ranks - 1).clamp(min=0)).masked_fill(ranks == 0, -torch.inf)
            row_counts = torch.searchsorted(negated, keys, right=True) if kind == QueryKind.RANK else ranks
        errors = row_counts if error_counts is None else error_counts.gather(1, row_counts)
        has_nan = (negated[:, 0].isnan() | negated[:, -1].isnan()).any().expand_as(row_counts)
        packed = (
            torch.stack([(0.0 - keys.double()).view(torch.int64), row_counts, errors, has_nan.long()]).cpu().numpy()
        )
        if packed[3, 0, 0]:
            return False
        results[..., batch] = packed[:3].transpose(0, 2, 1)
    return True


def _find_feasible_ranks(negated: Tensor, error_counts: Tensor | None, rules: np.ndarray) -> Tensor:
    """[columns, rules]: the most rows that meet each rule without dividing a tie."""
    assert error_counts is not None
    row_counts = torch.arange(1, negated.shape[1] + 1, device=negated.device)
    tie_ends = pad(negated[:, 1:] != negated[:, :-1], (0, 1), value=True) * row_counts
    slacks = (ConsistencyRule(*rule).compute_slack(row_counts, error_counts[:, 1:]) for rule in rules.tolist())
    return torch.stack([(tie_ends * (slack >= 0)).amax(1) for slack in slacks], 1)


def _matches_cpu(search: Callable[..., bool], device: torch.device, dtype: torch.dtype) -> bool:
    """Compares every kind of query, on ties, signed zeros and infinities, at sizes that sort in different ways."""
    rng = np.random.default_rng(0)
    for row_count in (300, 20_001):
        scores = rng.normal(size=(row_count, 2)).astype(f"f{dtype.itemsize}")
        scores[:, 0] = scores[:, 0].round(1)
        scores[:3, 0] = np.inf, -np.inf, 1e-45
        correct = rng.normal(size=scores.shape) < scores + 0.5
        cases = {
            QueryKind.SELECT: [[0], [row_count // 10], [row_count // 2]],
            QueryKind.RANK: [[1], [row_count // 2], [row_count]],
            QueryKind.THRESHOLD: encode_keys(scores[:9]),
            QueryKind.RULE: [[1, 10, 0], [1, 1, 0], [0, 1, 1]],
        }
        for kind, values in cases.items():
            queries, is_labeled = np.array(values, np.int64), kind != QueryKind.SELECT
            expected, actual = np.zeros((2, 3, len(queries), 2), np.int64)
            _core.search_columns(scores, correct, kind, queries, expected, 1)
            labels = torch.tensor(correct, device=device) if is_labeled else None
            is_valid = search(torch.tensor(scores, device=device), labels, kind, queries, actual)
            compared = slice(3 if is_labeled else 1)
            if not is_valid or not np.array_equal(actual[compared], expected[compared]):
                return False
    return True


COMPILED_SEARCH = CheckedRoute("the compiled GPU search", search_each_column, partial(_matches_cpu, search_each_column))
BATCHED_SEARCH = CheckedRoute("the batched GPU search", search_batched, partial(_matches_cpu, search_batched))
