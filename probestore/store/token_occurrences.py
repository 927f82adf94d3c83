"""Where each stored token of a part occurs in the selected rows. Rows that begin alike share stored tokens."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from probestore.store.manifests import Manifest
from probestore.store.parts import TokenIndex
from probestore.tokens import concatenate_ranges

POSITION_BITS = 31  # A location is `row << POSITION_BITS | position`, so locations sort by row, then by position.


@dataclass(frozen=True)
class PartRows:
    """The selected rows of one part: their indices in the part, and their indices in the store."""

    manifest: Manifest
    local_indices: np.ndarray
    row_indices: np.ndarray


class TokenOccurrences:
    """Its arrays have an entry for each stored token. With `suffix_only`, a row's tokens begin after the shared prefix.

    It works on spans, so a long prefix that many rows share is never expanded for each of them.
    """

    def __init__(self, part: PartRows, suffix_only: bool) -> None:
        index, order = TokenIndex.from_manifest(part.manifest), part.row_indices.argsort()
        local_indices = part.local_indices[order]
        self._is_bidirectional = part.manifest.part.is_bidirectional
        self._token_ids, self._suffix_only = index.token_ids, suffix_only
        self._span_counts = np.diff(index.span_offsets)[local_indices]
        spans = index.spans[concatenate_ranges(index.span_offsets[local_indices], self._span_counts)]
        self._starts, self._lengths = spans.T.astype(np.int64)
        self._row_indices = part.row_indices[order].repeat(self._span_counts)
        self._positions = self._sum_earlier_spans(self._lengths)
        first_positions = index.prefix_lengths[local_indices].repeat(self._span_counts) * suffix_only
        skipped_counts = (first_positions - self._positions).clip(0)
        self._counted_lengths = (self._lengths - skipped_counts).clip(0)
        self._counted_starts = self._starts + self._lengths - self._counted_lengths

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of occurrences."""
        entered, exited = (
            np.bincount(edges, minlength=len(self._token_ids) + 1)
            for edges in (self._counted_starts, self._starts + self._lengths)
        )
        return (entered - exited).cumsum()[:-1]

    @cached_property
    def locations(self) -> np.ndarray:
        """The location in the lowest row. It is arbitrary where `counts` is 0."""
        spans = self._first_spans
        if self._suffix_only:
            spans = self._find_first_spans(self._counted_starts, self._counted_lengths)
        return (self._row_indices[spans] << POSITION_BITS) + self._token_positions

    @cached_property
    def context_hashes(self) -> np.ndarray:
        """int64, equal in any part for tokens that have the same position and see the same token ids."""
        positions = self._token_positions.astype(np.uint64)
        totals = np.append(np.uint64(0), _mix_bits(positions << 32 | self._token_ids.astype(np.uint64)).cumsum())
        span_sums = totals[self._starts + self._lengths] - totals[self._starts]
        if self._is_bidirectional:
            row_sums = np.add.reduceat(span_sums, self._span_counts.cumsum() - self._span_counts)
            return (row_sums.repeat(self._span_counts)[self._first_spans] + _mix_bits(positions)).view(np.int64)
        offsets = self._sum_earlier_spans(span_sums) - totals[self._starts]
        return (totals[1:] + offsets[self._first_spans]).view(np.int64)

    def sample_tokens(self, fractions: np.ndarray, run_length: int) -> np.ndarray:
        """The stored tokens of `run_length` consecutive occurrences from each fraction of all, wrapping at the end."""
        ends = self._counted_lengths.cumsum()
        occurrences = ((fractions * ends[-1]).astype(np.int64)[:, None] + np.arange(run_length)).ravel() % ends[-1]
        spans = ends.searchsorted(occurrences, "right")
        return (self._starts + self._lengths - ends)[spans] + occurrences

    @cached_property
    def _first_spans(self) -> np.ndarray:
        return self._find_first_spans(self._starts, self._lengths)

    @cached_property
    def _token_positions(self) -> np.ndarray:
        return np.arange(len(self._token_ids)) + (self._positions - self._starts)[self._first_spans]

    def _find_first_spans(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """The lowest span that covers each token, or the last span where none does."""
        distinct_spans = np.unique(starts << 32 | lengths, return_index=True)[1]
        starts, lengths = starts[distinct_spans], lengths[distinct_spans]
        first_spans = np.full(len(self._token_ids), len(self._starts) - 1)
        np.minimum.at(first_spans, concatenate_ranges(starts, lengths), distinct_spans.repeat(lengths))
        return first_spans

    def _sum_earlier_spans(self, values: np.ndarray) -> np.ndarray:
        """For each span, the sum of `values` over the spans before it in its row."""
        totals = values.cumsum() - values
        return totals - totals[self._span_counts.cumsum() - self._span_counts].repeat(self._span_counts)


def _mix_bits(values: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64: a bijection on uint64."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> 27) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> 31
