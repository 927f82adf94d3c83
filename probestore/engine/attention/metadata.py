"""Which keys each token of a packed step attends to."""

import itertools
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from probestore.models.devices import copy_to_device
from probestore.tokens import concatenate_ranges


class AttentionMetadata:
    """`sequence_spans[i]` alternates the first slots and lengths of sequence i's keys, in order of position.

    Its `query_counts[i]` queries are the last of those tokens, and lie in its last span.
    """

    def __init__(self, sequence_spans: Sequence[Sequence[int]], query_counts: NDArray[np.int64]) -> None:
        self.span_offsets = accumulate_offsets(np.fromiter(map(len, sequence_spans), np.int64, len(query_counts)) // 2)
        flat_spans = itertools.chain.from_iterable(sequence_spans)
        self.spans = np.fromiter(flat_spans, np.int64, 2 * self.span_offsets[-1]).reshape(-1, 2)
        self.last_spans = self.spans[self.span_offsets[1:] - 1]
        self.query_counts = query_counts
        self.key_counts = np.add.reduceat(self.spans[:, 1], self.span_offsets[:-1])
        self.positions = self.key_counts - query_counts
        self.slot_mapping = self.last_spans[:, 0] + self.last_spans[:, 1] - query_counts
        self.sequence_indices = np.arange(len(query_counts))
        self.is_decode = bool(query_counts.max() == 1)
        if not self.is_decode:
            self.positions, self.slot_mapping = (
                concatenate_ranges(array, query_counts) for array in (self.positions, self.slot_mapping)
            )
            self.sequence_indices = np.repeat(self.sequence_indices, query_counts)
        self._gather_indices: dict[torch.device, list[torch.Tensor]] = {}

    @cached_property
    def cu_seqlens_q(self) -> NDArray[np.int64]:
        return accumulate_offsets(self.query_counts)

    def get_gather_indices(self, device: torch.device) -> list[torch.Tensor]:
        """All sequences' key slots, cu_seqlens_q and cu_seqlens_k. They are copied once a step, not once a layer."""
        if device not in self._gather_indices:
            offsets = (array.astype(np.int32) for array in (self.cu_seqlens_q, accumulate_offsets(self.key_counts)))
            arrays: list[np.ndarray] = [concatenate_ranges(self.spans[:, 0], self.spans[:, 1]), *offsets]
            self._gather_indices[device] = [copy_to_device(array, device) for array in arrays]
        return self._gather_indices[device]


def accumulate_offsets(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    offsets = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=offsets[1:])
    return offsets
