"""Exact quantiles of many float32 columns, over shards that can be read twice, in memory that does not grow with rows.

The first pass counts the high 16 bits of each score, which locates the bin of every quantile. The second counts the
distinct scores in those bins, of which each has at most 65,536. A sample lets the first pass count the scores near
each quantile too, and then the second is needed only if the sample misled.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from probestore.errors import InvalidInputError
from probestore.kernels.arrays import to_host, to_score_matrix
from probestore.kernels.keys import decode_keys, encode_keys
from probestore.kernels.levels import parse_levels
from probestore.kernels.passes import require_unchanged
from probestore.kernels.queries import make_nan_error
from probestore.kernels.score_summary import (
    BIN_BITS,
    KEY_BITS,
    KEY_OFFSET,
    ScoreSummary,
    SparseCounter,
    SparseCounts,
    summarize_scores,
)

NAN_BIN = (1 << BIN_BITS) - 1

Summarize = Callable[[Iterable[Any]], ScoreSummary]

MARGIN_STANDARD_ERRORS = 5  # Wide, since neighboring tokens are not independent.
MAX_PREDICTED_CANDIDATES = 1 << 22  # 16 bytes each


def compute_quantiles(
    map_shards: Callable[[Summarize], Iterable[ScoreSummary]],
    quantiles: Any,
    column_count: int,
    *,
    sample: Any = None,
    row_count: int = 0,
) -> np.ndarray:
    """float32 [*quantiles' shape, columns]: the ceil(quantile * rows)-th lowest score, and the lowest for quantile 0.

    `map_shards(summarize)` must call `summarize(batches)` for each shard and yield the results, in any order. It is
    called once or twice, and must produce the same scores each time. `summarize` can be pickled. `batches` is an
    iterable of float32 [rows, column_count] arrays or tensors, on any device, or of `RepeatedScores`.

    `sample`, the scores of some thousands of rows from all over the shards, usually saves the second pass. It is
    ignored where the total `row_count`, if given, shows that it would take too much memory. Neither changes the result.
    """
    ratios, shape = parse_levels("quantiles", quantiles)
    boundaries = _predict_boundaries(
        sample, [numerator / denominator for numerator, denominator in ratios], column_count, row_count
    )
    summarize = partial(summarize_scores, column_count)
    histogram_counter, candidate_parts, candidate_count = SparseCounter(), [], 0
    for summary in map_shards(partial(summarize, boundaries)):
        histogram_counter.add(summary.histogram)
        candidate_parts.append(summary.candidates)
        if (candidate_count := candidate_count + len(summary.candidates.values)) > MAX_PREDICTED_CANDIDATES:
            candidate_parts, boundaries = [], boundaries[:0]
    histogram = histogram_counter.merge_parts()
    row_count = _validate_histogram(histogram, column_count)

    # Ranks count from 1 through all columns in turn, as the cells do.
    column_ranks = np.array(
        [max(-(-row_count * numerator // denominator), 1) for numerator, denominator in ratios], np.int64
    )
    ranks = column_ranks[:, None] + row_count * np.arange(column_count)
    totals = histogram.counts.cumsum()
    positions = totals.searchsorted(ranks)
    target_bins = np.unique(histogram.values[positions])
    summaries: Iterable[SparseCounts] = candidate_parts
    if not (boundaries.searchsorted(target_bins, "right") % 2).all():
        boundaries = np.stack([target_bins, target_bins + 1], 1).ravel()
        summaries = (summary.candidates for summary in map_shards(partial(summarize, boundaries)))
    candidate_counter = SparseCounter()
    for part in summaries:
        candidate_counter.add(_keep_bins(part, target_bins))
    candidates = candidate_counter.merge_parts()

    candidate_totals = np.append(0, candidates.counts.cumsum())
    bins = histogram.values[positions]
    starts, ends = (candidate_totals[candidates.values.searchsorted(edge << BIN_BITS)] for edge in (bins, bins + 1))
    require_unchanged(np.array_equal(ends - starts, histogram.counts[positions]))
    cells = candidates.values[candidate_totals.searchsorted(ends - (totals[positions] - ranks)) - 1]
    keys = (cells % (1 << KEY_BITS) - KEY_OFFSET).astype(np.int32)
    return decode_keys(keys).astype(np.float32).reshape(*shape, column_count)


def _predict_boundaries(sample: Any, quantiles: list[float], column_count: int, row_count: int) -> np.ndarray:
    """The ranges of bins in which the sample expects the quantiles."""
    if sample is None or not len(sample) or not quantiles:
        return np.empty(0, np.int64)
    scores = np.array(to_host("sample", to_score_matrix(sample, column_count)).T, order="C")
    scores.sort()
    sample_size, levels = scores.shape[1], np.sort(quantiles)
    margins = MARGIN_STANDARD_ERRORS * (np.sqrt(sample_size * levels * (1 - levels)) + 2)
    if 2 * margins.sum() / sample_size * row_count * column_count > MAX_PREDICTED_CANDIDATES:
        return np.empty(0, np.int64)
    # Positions beyond the sample take the lowest and the highest bin.
    scores = np.pad(scores, ((0, 0), (1, 1)), constant_values=(-np.inf, np.inf))
    positions = (sample_size * levels + [-margins, margins]).clip(0, sample_size + 1).astype(np.int64)
    cells = encode_keys(scores[:, positions]).astype(np.int64) + KEY_OFFSET
    bins = (cells + (np.arange(column_count)[:, None, None] << KEY_BITS)) >> BIN_BITS
    starts, ends = np.sort(bins[:, 0].ravel()), np.sort(bins[:, 1].ravel()) + 1
    starts[1:] = np.maximum(starts[1:], ends[:-1])  # Ranges that overlap become adjacent.
    return np.stack([starts, ends], 1).ravel()


def _validate_histogram(histogram: SparseCounts, column_count: int) -> int:
    """Returns the number of rows."""
    score_count = int(histogram.counts.sum())
    if not score_count:
        raise InvalidInputError("quantiles need at least one score, but the shards have 0 rows")
    if nan_count := histogram.counts[histogram.values % (1 << BIN_BITS) == NAN_BIN].sum():
        raise make_nan_error(nan_count, score_count)
    return score_count // column_count


def _keep_bins(candidates: SparseCounts, bins: np.ndarray) -> SparseCounts:
    starts, ends = (candidates.values.searchsorted(edge << BIN_BITS) for edge in (bins, bins + 1))
    sizes = ends - starts
    indices = np.arange(sizes.sum()) + np.repeat(ends - sizes.cumsum(), sizes)
    return SparseCounts(candidates.values[indices], candidates.counts[indices])
