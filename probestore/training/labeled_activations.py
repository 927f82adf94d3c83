"""Stored activations with their labels, and a guard's decisions on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray

from probestore.calibration.certificate import Certificate
from probestore.calibration.multi_exit import ExitScores
from probestore.calibration.sequences import TestSequence
from probestore.guard import ExitHead
from probestore.layers import Layer
from probestore.recipes.labels import Labels
from probestore.store import Store
from probestore.training.guarantee_spec import GuaranteeSpec
from probestore.training.splits import HeldOutRows, IndexArray, Mask
from probestore.training.stored_rows import StoredRows


def read_exit_states(store: Store | StoredRows, decode_step: int, layer: Layer, rows: IndexArray) -> torch.Tensor:
    return store.generated(decode_step, layer, rows) if decode_step else store.last(layer, rows)


@dataclass(frozen=True)
class ExitDecisions:
    """For each row: the index of its exit or -1, and the class and the score at that exit or else at the last one."""

    exit_indices: IndexArray
    predicted: IndexArray
    scores: NDArray[np.float64]

    @property
    def is_selected(self) -> Mask:
        return self.exit_indices >= 0


@dataclass(frozen=True)
class LabeledActivations:
    """Stored rows with their labels. The store may hold more rows than there are labels."""

    store: Store | StoredRows
    labels: Labels
    is_labeled: Mask  # false where the user's label column is empty: the row is excluded, not counted as an error

    @cached_property
    def forward_pass_counts(self) -> IndexArray | None:
        """A completion of n tokens takes n forward passes, the first of them over the prompt."""
        if not self.store.settings.max_new_tokens:
            return None
        return pc.list_value_length(self.store.records["completion_ids"]).to_numpy().astype(np.int64)

    def find_active_rows(self, decode_step: int, rows: IndexArray) -> IndexArray:
        """The indices into `rows` of those that are still generating after `decode_step` tokens."""
        if self.forward_pass_counts is None:
            return np.arange(len(rows))
        return np.flatnonzero(self.forward_pass_counts[rows] > decode_step)

    def score_exits(
        self, exit_heads: Sequence[ExitHead], rows: IndexArray, spec: GuaranteeSpec
    ) -> tuple[IndexArray, ExitScores]:
        """The predicted classes, and the scores with their outcomes under `spec`. Arrays are [exits, rows]."""
        shape = len(exit_heads), len(rows)
        predicted, scores = np.zeros(shape, np.int64), np.full(shape, -np.inf)
        for exit_index, head in enumerate(exit_heads):
            if len(indices := self.find_active_rows(head.decode_step, rows)):
                states = read_exit_states(self.store, head.decode_step, head.layer, rows[indices])
                predicted[exit_index, indices], scores[exit_index, indices] = head.score_states(states)
        return predicted, ExitScores(scores, spec.compute_outcomes(self.labels, rows, predicted))

    def compute_decisions(
        self, exit_heads: Sequence[ExitHead], rows: IndexArray, certificate: Certificate
    ) -> ExitDecisions:
        predicted, exit_scores = self.score_exits(exit_heads, rows, GuaranteeSpec())
        exit_indices, indices = exit_scores.find_first_exits(certificate.threshold), np.arange(len(rows))
        return ExitDecisions(exit_indices, predicted[exit_indices, indices], exit_scores.scores[exit_indices, indices])

    def certify_exits(
        self,
        exit_heads: Sequence[ExitHead],
        sample: HeldOutRows,
        spec: GuaranteeSpec,
        sequence: TestSequence | None = None,
    ) -> Certificate:
        return spec.certify(self.score_exits(exit_heads, sample.rows, spec)[1], sequence, sample.is_representative)
