"""What a worker sends for an exact quantile search: a radix histogram, and the distinct scores in selected bins.

A score's cell is `column * 2**32 + key + 2**31`, and its bin is `cell >> 16`. Both sort by column, then by score.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from probestore import _core
from probestore.errors import InvalidInputError
from probestore.kernels.arrays import is_on_gpu, to_host, to_score_matrix

BIN_BITS, KEY_BITS, KEY_OFFSET = 16, 32, 1 << 31
MIN_PENDING_ENTRIES = 1 << 20


class SparseCounts(NamedTuple):
    """Distinct int64 values in ascending order, and the count of each."""

    values: np.ndarray
    counts: np.ndarray


class SparseCounter:
    """Adds up SparseCounts, in memory that is proportional to the number of distinct values."""

    def __init__(self) -> None:
        self._parts = [SparseCounts(np.empty(0, np.int64), np.empty(0, np.int64))]
        self._pending_count = 0

    def add(self, part: SparseCounts) -> None:
        self._parts.append(part)
        self._pending_count += len(part.values)
        if self._pending_count > max(MIN_PENDING_ENTRIES, len(self._parts[0].values)):
            self.merge_parts()

    def merge_parts(self) -> SparseCounts:
        parts = [part for part in self._parts if len(part.values)] or self._parts[:1]
        if len(parts) > 1:
            values, counts = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
            order = values.argsort(kind="stable")  # It merges the sorted runs.
            values = values[order]
            starts = np.flatnonzero(np.append(True, values[1:] != values[:-1]))
            parts = [SparseCounts(values[starts], np.add.reduceat(counts[order], starts))]
        self._parts, self._pending_count = parts, 0
        return parts[0]


class ScoreSummary(NamedTuple):
    histogram: SparseCounts  # of bins
    candidates: SparseCounts  # of the cells in selected bins


class RepeatedScores(NamedTuple):
    """A batch in which row `i` counts `repeats[i]` times. `repeats` is a NumPy array of integers from 0 up."""

    scores: Any
    repeats: np.ndarray


def summarize_scores(column_count: int, boundaries: np.ndarray, batches: Iterable[Any]) -> ScoreSummary:
    """`boundaries` are ascending bins, which alternately start and end a range of selected bins."""
    counters: dict[tuple[Any, int], Any] = {}
    histogram, candidates = SparseCounter(), SparseCounter()
    pending_cells: dict[int, list[np.ndarray]] = defaultdict(list)  # One sort is faster than merging many.

    def flush_cells(min_cell_count: int) -> None:
        for multiplier, arrays in pending_cells.items():
            if arrays and sum(map(len, arrays)) >= min_cell_count:
                values, counts = np.unique(np.concatenate(arrays), return_counts=True)
                candidates.add(SparseCounts(values, counts * multiplier))
                arrays.clear()

    for batch in batches:
        for scores, multiplier in _split_repeats(batch, column_count):
            device = scores.device if is_on_gpu(scores) else None
            if (device, multiplier) not in counters:
                counters[device, multiplier] = _make_counter(column_count, boundaries, device)
            if len(cells := counters[device, multiplier].add(scores)):
                pending_cells[multiplier].append(to_host("cells", cells))
        flush_cells(MIN_PENDING_ENTRIES)
    flush_cells(0)
    for (_, multiplier), counter in counters.items():
        values, counts = counter.export_counts()
        histogram.add(SparseCounts(values, counts * multiplier))
    return ScoreSummary(histogram.merge_parts(), candidates.merge_parts())


def _split_repeats(batch: Any, column_count: int) -> Iterator[tuple[Any, int]]:
    """For each power of two, the rows whose `repeats` have that bit. A row is counted at most 63 times."""
    if not isinstance(batch, RepeatedScores):
        yield to_score_matrix(batch, column_count), 1
        return
    scores, repeats = to_score_matrix(batch.scores, column_count), batch.repeats
    if repeats.dtype.kind not in "iu" or repeats.shape != (len(scores),) or repeats.min(initial=0) < 0:
        actual = f"{repeats.dtype} of shape {list(repeats.shape)}"
        raise InvalidInputError(f"repeats must be {len(scores)} integers from 0 up, not {actual}")
    for bit in range(int(repeats.max(initial=0)).bit_length()):
        if len(rows := np.flatnonzero(repeats & (1 << bit))):
            yield (scores if len(rows) == len(scores) else scores[rows]), 1 << bit


def _make_counter(column_count: int, boundaries: np.ndarray, device: Any) -> Any:
    if device is None:
        return _core.RadixCounter(column_count, boundaries)
    from probestore.kernels.torch_ops import RadixCounter

    return RadixCounter(column_count, boundaries, device)
