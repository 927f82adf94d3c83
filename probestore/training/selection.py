"""Fits probes, and selects their layer, regularisation and exit policy. It reads no calibration or test row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from probestore.calibration.multi_exit import FALLBACK_ALPHA_WEIGHT, ExitScores, select_exit_policy
from probestore.calibration.sequences import TestSequence
from probestore.cluster import Cluster
from probestore.errors import InvalidInputError
from probestore.guard import ExitHead
from probestore.kernels.arrays import as_array
from probestore.layers import Layer
from probestore.models.devices import resolve_device
from probestore.probes.array_ops import get_array_module
from probestore.probes.linear import LinearProbe
from probestore.probes.logistic import fit_probes
from probestore.recipes.labels import Labels
from probestore.store import Store
from probestore.training.folds import build_folds
from probestore.training.guarantee_spec import GuaranteeSpec
from probestore.training.labeled_activations import LabeledActivations, read_exit_states
from probestore.training.splits import IndexArray, Mask, Partition, Splits
from probestore.training.stored_rows import StoredRows

C_GRID = (0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 1.0)


@dataclass(frozen=True)
class ProbeCandidate:
    """One layer's best probe, with the out-of-fold `scores` and `outcomes` of `rows`."""

    exit_head: ExitHead
    c_value: float
    merit: float
    rows: IndexArray
    scores: NDArray[np.float32]
    outcomes: Mask


@dataclass(frozen=True)
class LayerFitTask:
    """Selects C and fits one layer. `rows` are train and select rows, and `labels` and `folds` cover only those."""

    store: Store | StoredRows
    decode_step: int
    rows: IndexArray
    labels: Labels
    folds: list[tuple[Mask, IndexArray]]  # the training mask and the held-out indices of each
    spec: GuaranteeSpec
    calibration_row_count: int
    device: str

    def __call__(self, layer: Layer) -> ProbeCandidate:
        labels, train_masks = self.labels, [train_mask for train_mask, _ in self.folds]
        states = read_exit_states(self.store, self.decode_step, layer, self.rows).to(resolve_device(self.device))
        probes = fit_probes(states, labels.targets, C_GRID, train_masks, labels.balance)
        fold_states = [states[indices] for _, indices in self.folds]
        outputs = [
            self._build_head(probe, layer).score_on_device(held_out_states)
            for c_index in range(len(C_GRID))
            for probe, held_out_states in zip(probes[c_index :: len(C_GRID)], fold_states, strict=True)
        ]
        predicted, scores = (
            get_array_module(parts[0]).concatenate(parts).reshape(len(C_GRID), -1)
            for parts in zip(*outputs, strict=True)
        )
        held_out = np.concatenate([indices for _, indices in self.folds])
        outcomes = self.spec.compute_outcomes(labels, held_out, as_array(predicted))
        index, merit = self.spec.select_candidate(scores, outcomes, self.calibration_row_count)
        (probe,) = fit_probes(states, labels.targets, C_GRID[index], [labels.trainable], labels.balance)
        head = self._build_head(probe, layer)
        # Copies, so that the other columns can be freed.
        best_scores, best_outcomes = as_array(scores[index]).copy(), outcomes[index].copy()
        return ProbeCandidate(head, C_GRID[index], merit, self.rows[held_out], best_scores, best_outcomes)

    def _build_head(self, probe: LinearProbe, layer: Layer) -> ExitHead:
        positive_class = self.labels.alarm.positive_class if self.labels.alarm else None
        return ExitHead(probe, layer, self.store.settings.float_dtype, positive_class, self.decode_step)


@dataclass(frozen=True)
class ModelSelector:
    activations: LabeledActivations
    splits: Splits
    partition: Partition
    spec: GuaranteeSpec

    @property
    def calibration_row_count(self) -> int:
        return len(self.partition.calibration.representatives)

    def fit_candidates(self, cluster: Cluster, device: str) -> list[list[ProbeCandidate]]:
        """For each exit, each layer's best probe. A later exit that too few rows reach is omitted."""
        store, candidates_by_exit = self.activations.store, []
        fit_rows = np.flatnonzero(self.partition.train_mask | self.partition.select_mask)
        for decode_step in (0, *store.settings.decode_steps):
            rows = fit_rows[self.activations.find_active_rows(decode_step, fit_rows)]
            labels, folds = build_folds(self.activations.labels, self.splits, self.partition, rows)
            if folds:
                task = LayerFitTask(
                    store, decode_step, rows, labels, folds, self.spec, self.calibration_row_count, device
                )
                title = f"Fitting at token {decode_step}" if decode_step else "Fitting probes"
                candidates_by_exit.append(cluster.map(task, store.settings.layers, title, "layers"))
            elif not decode_step:
                raise InvalidInputError(_format_class_count_error(self.activations.labels, fit_rows))
        return candidates_by_exit

    def build_policies(
        self, candidates: Sequence[ProbeCandidate]
    ) -> list[tuple[tuple[ExitHead, ...], TestSequence | None]]:
        """The first exit alone, and several exits if they should save more. They divide one significance level."""
        multi_exit_policies = self._build_multi_exit_policies(candidates)
        first, alpha_weight = candidates[0], FALLBACK_ALPHA_WEIGHT if multi_exit_policies else 1.0
        sequence = self.spec.plan_tests(first.scores, first.outcomes, self.partition.calibration, alpha_weight)
        return [((first.exit_head,), sequence), *multi_exit_policies]

    def _build_multi_exit_policies(
        self, candidates: Sequence[ProbeCandidate]
    ) -> list[tuple[tuple[ExitHead, ...], TestSequence]]:
        if len(candidates) == 1 or self.activations.forward_pass_counts is None:
            return []
        rows = np.sort(candidates[0].rows)
        scores, outcomes = np.full((len(candidates), len(rows)), -np.inf), np.zeros((len(candidates), len(rows)), bool)
        for exit_index, candidate in enumerate(candidates):
            _, output_indices, local_indices = np.intersect1d(rows, candidate.rows, return_indices=True)
            scores[exit_index, output_indices] = candidate.scores[local_indices]
            outcomes[exit_index, output_indices] = candidate.outcomes[local_indices]
        pass_counts = self.activations.forward_pass_counts[rows]
        decode_steps = np.array([[candidate.exit_head.decode_step] for candidate in candidates])
        savings = (pass_counts - 1 - decode_steps) / pass_counts.mean()
        policy = select_exit_policy(
            ExitScores(scores, outcomes), savings, self.calibration_row_count, self.spec.target, self.spec.confidence
        )
        if policy is None:
            return []
        exit_heads = tuple(
            replace(candidate.exit_head, scale=scale, offset=offset)
            for candidate, scale, offset in zip(
                candidates, policy.scales.tolist(), policy.offsets.tolist(), strict=True
            )
            if offset > -np.inf
        )
        return [(exit_heads, policy.sequence)]


def _format_class_count_error(labels: Labels, rows: IndexArray) -> str:
    is_trainable = labels.trainable[rows]
    counts = np.bincount(labels.targets[rows][is_trainable], minlength=len(labels.classes))
    class_counts = [f"{count} {name!r}" for name, count in zip(labels.classes, counts, strict=True)]
    return (
        f"a probe needs examples of two classes or more, and the {len(rows)} training rows give "
        f"{', '.join(class_counts[:8])} and {(~is_trainable).sum()} that cannot be used: "
        "add rows, or change the recipe or the model (the completions are in the store)"
    )
