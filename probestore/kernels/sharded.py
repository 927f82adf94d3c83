"""Exact searches over one column of scores, wherever its shards are held.

A search counts the rows in a radix histogram laid out from a sample, derives from those counts which few bins can
hold the answer, and sorts only those. Counts add up, so the answer does not depend on how the rows are sharded.
"""

import math
from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any

import numpy as np

from probestore.errors import InvalidInputError
from probestore.kernels import passes
from probestore.kernels.bin_edges import MAX_CUSTOM_EDGES, BinEdges
from probestore.kernels.histogram import Histogram, MapShards
from probestore.kernels.keys import decode_keys, get_key_range
from probestore.kernels.levels import ConsistencyRule
from probestore.kernels.queries import QueryKind, SearchableScores

MAX_UNSAMPLED_ROWS = 1 << 16  # Up to this many rows are faster to sort than to sample.
SAMPLE_SIZE = 1 << 14
BINS_PER_QUERY, MIN_BINS, MAX_BINS = 48, 1 << 10, 1 << 17


class ScorePieces(SearchableScores):
    """One column of scores held in shards. Its methods are the functions of the same names in probestore.kernels.

    `map_shards(function)` must call `function(scores, correct)` on every shard and return the results, in any order.
    The function can be pickled, so it can run where the shard is. `correct` may be None for `conformal_quantile`.
    """

    def __init__(self, map_shards: MapShards) -> None:
        self._map_shards = map_shards
        shard_infos = [info for info in map_shards(passes.get_shard_info) if info[0]]
        itemsizes = {itemsize for _, itemsize, _ in shard_infos} or {8}
        if len(itemsizes) > 1:
            raise InvalidInputError("every shard's scores must have the same dtype, not both float32 and float64")
        self.n_rows = sum(row_count for row_count, _, _ in shard_infos)
        self.itemsize = itemsizes.pop()
        self.has_labels = all(has_labels for _, _, has_labels in shard_infos)
        self._key_range = get_key_range(self.itemsize)

    @classmethod
    def of(cls, pieces: Iterable[tuple[Any, Any]]) -> ScorePieces:
        """From (scores, correct) pairs in this process."""
        shards = [passes.validate_shard(scores, correct) for scores, correct in pieces]
        return cls(lambda function: (function(*shard) for shard in shards))

    def answer_queries(self, kind: QueryKind, queries: np.ndarray) -> np.ndarray:
        key_dtype = self._key_range.dtype
        values = queries[:, 0].astype(key_dtype if kind == QueryKind.THRESHOLD else np.int64)
        results = np.zeros((3, len(queries)), np.int64)
        results[0] = self._key_range[1] - 1  # The key of inf, for rank 0 and for a rule that no threshold meets.
        if kind == QueryKind.RULE:
            rules = [ConsistencyRule(*rule) for rule in queries.tolist()]
            histogram = Histogram(self._map_shards, self._choose_bin_edges(len(rules)))
            for index, key_counts in enumerate(histogram.find_lowest(rules, *self._key_range)):
                if key_counts:
                    results[:, index] = key_counts
        elif kind == QueryKind.THRESHOLD:
            is_few = len(values) <= MAX_CUSTOM_EDGES
            bin_edges = BinEdges.from_edges(values) if is_few else self._choose_bin_edges(len(values))
            results[:] = Histogram(self._map_shards, bin_edges).count_at(values, by_rank=False)
        else:
            results[:, values > 0] = self._count_at_ranks(values[values > 0])
        results[0] = decode_keys(results[0].astype(key_dtype)).view(np.int64)
        return results[..., None]

    def _count_at_ranks(self, ranks: np.ndarray) -> np.ndarray:
        if 4 * len(ranks) <= MAX_CUSTOM_EDGES and self.n_rows > MAX_UNSAMPLED_ROWS:
            bin_edges = BinEdges.from_quantiles(self._sample, 1 - ranks / self.n_rows)
        else:
            bin_edges = self._choose_bin_edges(len(ranks))
        return Histogram(self._map_shards, bin_edges).count_at(ranks, by_rank=True)

    def _choose_bin_edges(self, query_count: int) -> BinEdges:
        if self.n_rows <= MAX_UNSAMPLED_ROWS:
            return BinEdges.from_edges(self._key_range)
        bin_count = min(max(BINS_PER_QUERY * query_count, MIN_BINS), MAX_BINS, self.n_rows // 8)
        return BinEdges.from_sample(self._sample, bin_count)

    @cached_property
    def _sample(self) -> np.ndarray:
        samples = self._map_shards(partial(passes.sample_keys, math.ceil(self.n_rows / SAMPLE_SIZE)))
        min_key, nan_key = self._key_range
        return np.sort(np.concatenate(list(samples)).clip(min_key, nan_key - 1).astype(min_key.dtype))
