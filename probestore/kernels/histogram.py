"""Counts of rows in bins, added up over shards, and the exact answers found by sorting the few bins that matter."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from probestore import _core
from probestore.kernels import passes
from probestore.kernels.bin_edges import BinEdges
from probestore.kernels.levels import ConsistencyRule
from probestore.kernels.queries import make_nan_error

MapShards = Callable[[Callable[[Any, Any], Any]], Iterable[Any]]
KeyCounts = tuple[int, int, int]  # A key, the rows at or above it, and the wrong ones among them.

MAX_GATHERED_ROWS = 1 << 22  # At most this many keys are held at once, or a quarter of all rows if that is more.
REFINEMENT_BIN_COUNT = 4096


@dataclass(frozen=True)
class GatheredBins:
    """Whole bins, sorted. Bin `bins[i]` is `keys[starts[i]:starts[i + 1]]`, and the same for its wrong rows."""

    bins: np.ndarray
    keys: np.ndarray
    starts: np.ndarray
    wrong_keys: np.ndarray
    wrong_starts: np.ndarray


class Histogram:
    """Bin i holds the keys from `edges[i]` to just below `edges[i + 1]`."""

    def __init__(self, map_shards: MapShards, bin_edges: BinEdges) -> None:
        self._map_shards, self._bin_edges, self.edges = map_shards, bin_edges, bin_edges.get_lower_bounds()
        counts = np.zeros((len(self.edges), 2), np.int64)
        for shard in map_shards(partial(passes.compute_histogram, bin_edges)):
            counts += shard
        if nan_count := counts[-1].sum():
            raise make_nan_error(int(nan_count), int(counts.sum()))
        self.bin_sizes, self.bin_errors = counts[:, 0] + counts[:, 1], counts[:, 1]
        # The rows at or above each edge, and the wrong ones among them.
        self.row_counts, self.error_counts = (np.cumsum(bins[::-1])[::-1] for bins in (self.bin_sizes, self.bin_errors))
        self.is_single_key = np.append(self.edges[:-1] + 1 == self.edges[1:], True)
        self._max_gathered_rows = max(MAX_GATHERED_ROWS, int(self.row_counts[0]) // 4)

    def count_at(self, queries: np.ndarray, by_rank: bool) -> np.ndarray:
        """[3, queries]: the key, rows and errors at each key, or at each rank from the top."""
        if by_rank:
            bins = len(self.edges) - 1 - np.searchsorted(self.row_counts[::-1], queries)
            needs_search = ~self.is_single_key[bins]
        else:
            bins = np.searchsorted(self.edges, queries, "right") - 1
            needs_search = self.edges[bins] != queries
        key_counts = np.stack(
            [self.edges[bins] if by_rank else queries, self.row_counts[bins], self.error_counts[bins]]
        )
        large_bins, small_bins = self._split_by_size(bins[needs_search])
        for bin_index in large_bins:
            mask = needs_search & (bins == bin_index)
            key_counts[:, mask] = self._refine_bin(bin_index).count_at(queries[mask], by_rank)
        for gathered in self._gather_batches(small_bins):
            slots = np.searchsorted(gathered.bins, bins).clip(max=len(gathered.bins) - 1)
            mask = needs_search & (gathered.bins[slots] == bins)
            slots = slots[mask]
            keys = (
                gathered.keys[gathered.starts[slots] + key_counts[1, mask] - queries[mask]]
                if by_rank
                else queries[mask]
            )
            key_counts[0, mask] = keys
            key_counts[1, mask] -= np.searchsorted(gathered.keys, keys) - gathered.starts[slots]
            key_counts[2, mask] -= np.searchsorted(gathered.wrong_keys, keys) - gathered.wrong_starts[slots]
        return key_counts

    def find_lowest(self, rules: list[ConsistencyRule], low: Any, high: Any) -> list[KeyCounts | None]:
        """For each rule, the lowest threshold that meets it at a row's key from `low` to just below `high`."""
        is_in_range = (low <= self.edges) & (self.edges < high)
        candidate_bins = [self._find_candidate_bins(rule, is_in_range) for rule in rules]
        results = [
            [self._get_bin_counts(bins[-1])] if len(bins) and self.is_single_key[bins[-1]] else []
            for bins in candidate_bins
        ]
        required_bins = np.concatenate([np.empty(0, np.int64), *candidate_bins])
        large_bins, small_bins = self._split_by_size(required_bins[~self.is_single_key[required_bins]])
        for bin_index in large_bins:
            for key_counts, result in zip(
                results,
                self._refine_bin(bin_index).find_lowest(rules, *self.edges[bin_index : bin_index + 2]),
                strict=True,
            ):
                key_counts += [result] if result else []
        pending = list(range(len(rules)))
        for gathered in self._gather_batches(small_bins):
            for level in pending.copy():
                if result := self._find_lowest_in(gathered, candidate_bins[level], rules[level]):
                    results[level].append(result)
                    pending.remove(level)
            if not pending:
                break
        return [min(key_counts, default=None) for key_counts in results]

    def _find_candidate_bins(self, rule: ConsistencyRule, is_in_range: np.ndarray) -> np.ndarray:
        """The bins that may hold the lowest threshold, up to the first whose own lowest score meets the rule."""
        slack, is_occupied = rule.compute_slack(self.row_counts, self.error_counts), is_in_range & (self.bin_sizes > 0)
        is_feasible = is_occupied & (slack >= 0)
        # At best, all of a bin's wrong rows lie below all of its correct ones.
        may_be_feasible = is_occupied & ~self.is_single_key & (slack + self.bin_errors * (rule.loss - rule.gain) >= 0)
        return np.flatnonzero(
            (is_feasible | may_be_feasible)[: is_feasible.argmax() + 1 if is_feasible.any() else None]
        )

    def _find_lowest_in(self, gathered: GatheredBins, bins: np.ndarray, rule: ConsistencyRule) -> KeyCounts | None:
        for slot in np.flatnonzero(np.isin(gathered.bins, bins)):
            keys = gathered.keys[gathered.starts[slot] : gathered.starts[slot + 1]]
            wrong_keys = gathered.wrong_keys[gathered.wrong_starts[slot] : gathered.wrong_starts[slot + 1]]
            _, count, error_counts = self._get_bin_counts(gathered.bins[slot])
            rows_below, errors_below = _core.find_first_feasible(
                keys, wrong_keys, rule.compute_slack(count, error_counts), rule.gain, rule.loss
            )
            if rows_below < len(keys):
                return int(keys[rows_below]), count - rows_below, error_counts - errors_below
        return None

    def _get_bin_counts(self, bin_index: int) -> KeyCounts:
        return int(self.edges[bin_index]), int(self.row_counts[bin_index]), int(self.error_counts[bin_index])

    def _split_by_size(self, bins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The distinct bins that are too large to hold, and the others."""
        bins = np.flatnonzero(np.bincount(bins))
        large_bins = self.bin_sizes[bins] > self._max_gathered_rows
        return bins[large_bins], bins[~large_bins]

    def _refine_bin(self, bin_index: int) -> Histogram:
        return Histogram(
            self._map_shards,
            BinEdges.from_range(self.edges[bin_index], self.edges[bin_index + 1], REFINEMENT_BIN_COUNT),
        )

    def _gather_batches(self, bins: np.ndarray) -> Iterator[GatheredBins]:
        """Gather the bins, lowest first, in batches of bounded size."""
        while len(bins):
            size = np.searchsorted(np.cumsum(self.bin_sizes[bins]), self._max_gathered_rows, "right")
            batch, bins = bins[:size], bins[size:]
            starts, wrong_starts = (
                np.append(0, np.cumsum(sizes[batch])) for sizes in (self.bin_sizes, self.bin_errors)
            )
            sizes = int(starts[-1]), int(wrong_starts[-1])
            results = list(self._map_shards(partial(passes.gather_bins, self._bin_edges, batch, sizes)))
            keys, wrong_keys = (_merge_sorted([shard[i] for shard in results], self.edges.dtype) for i in range(2))
            passes.require_unchanged((len(keys), len(wrong_keys)) == sizes)
            yield GatheredBins(batch, keys, starts, wrong_keys, wrong_starts)


def _merge_sorted(parts: list[np.ndarray], dtype: np.dtype) -> np.ndarray:
    if len(parts) == 1:
        return parts[0]
    keys = np.concatenate([np.empty(0, dtype), *parts])
    keys.sort()
    return keys
