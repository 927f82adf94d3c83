"""Where a search puts its bins: narrow where a sample says that the scores are dense."""

import math
from dataclasses import dataclass

import numpy as np

from probestore.kernels.keys import get_key_range

MAX_CUSTOM_EDGES = 28  # The kernels take 32, and three are always present.
SEGMENT_COUNT, GAP_COUNT = 8, 3


@dataclass(frozen=True)
class BinEdges:
    """The keys from `edges[i]` to the next are cut into bins at the multiples of `2 ** shifts[i]`.

    The first edge is the key of -inf. The last is that of NaN, which has a bin of its own.
    """

    edges: np.ndarray
    shifts: np.ndarray

    @classmethod
    def from_edges(cls, edges: np.ndarray) -> BinEdges:
        """One bin from each edge to the next. No shift is wide enough to span zero, so that is an edge too."""
        edges = np.unique(np.concatenate([edges, get_key_range(edges.itemsize), [0]]).astype(edges.dtype))
        return cls(edges, np.full(len(edges), 8 * edges.itemsize - 1))

    @classmethod
    def from_sample(cls, sample: np.ndarray, bins: int) -> BinEdges:
        """At most about this many bins, with similar fractions of a sorted sample."""
        indices = np.linspace(0, len(sample) - 1, SEGMENT_COUNT + 1).astype(np.int64)
        # Wide gaps would waste bins. There is usually one at zero, where keys are dense and scores are not.
        gaps = np.argsort(np.diff(sample.astype(np.float64)))[-GAP_COUNT:]
        undivided = cls.from_edges(
            np.concatenate([_get_sample_edges(sample, indices), sample[gaps] + 1, sample[gaps + 1], sample[-1:] + 1])
        )
        return undivided._subdivide(np.diff(np.searchsorted(sample, undivided.edges)) * bins // len(sample))

    @classmethod
    def from_quantiles(cls, sample: np.ndarray, quantiles: np.ndarray) -> BinEdges:
        """A bin of four standard errors either side of each of these quantiles of a sorted sample."""
        center = len(sample) * quantiles
        margin = 4 * np.sqrt(center * (1 - quantiles)) + 4
        indices = np.concatenate([center - margin, center + margin]).clip(0, len(sample) - 1)
        return cls.from_edges(_get_sample_edges(sample, indices.astype(np.int64)))

    @classmethod
    def from_range(cls, low: np.integer, high: np.integer, bins: int) -> BinEdges:
        """Bins of equal width from one key to another of the same sign."""
        undivided = cls.from_edges(np.array([low, high]))
        return undivided._subdivide(np.where(undivided.edges[:-1] == low, bins, 0))

    def get_lower_bounds(self) -> np.ndarray:
        """The lowest key of every bin."""
        segment_bounds = []
        for low, last, shift in self._get_segments():
            segment_bounds.append(
                np.maximum(np.arange(low >> shift, (last >> shift) + 1, dtype=self.edges.dtype) << shift, low)
            )
        return np.concatenate(segment_bounds)

    @property
    def n_bins(self) -> int:
        return sum((last >> shift) - (low >> shift) + 1 for low, last, shift in self._get_segments())

    def _get_segments(self) -> list[tuple[int, int, int]]:
        edges = self.edges.tolist()
        return list(zip(edges, [edge - 1 for edge in edges[1:]] + edges[-1:], self.shifts.tolist(), strict=True))

    def _subdivide(self, bins: np.ndarray) -> BinEdges:
        shifts = self.shifts.copy()
        for i in np.flatnonzero(bins > 1):
            shifts[i] = (math.ceil(np.diff(self.edges[i : i + 2])[0] / bins[i]) - 1).bit_length()
        return BinEdges(self.edges, shifts)


def _get_sample_edges(sample: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """The sample's keys at these indices. A repeated one also ends a bin, so that it never has to be gathered."""
    keys = sample[indices]
    is_repeated = np.searchsorted(sample, keys, "right") - np.searchsorted(sample, keys) > 1
    return np.concatenate([keys, keys[is_repeated] + 1])
