"""Trains a guard on a store: labels the rows, fits and selects probes, calibrates a threshold and measures it."""

from dataclasses import dataclass

import pyarrow as pa

from probestore.calibration.certificate import Certificate
from probestore.calibration.splits import SPLIT_FRACTIONS
from probestore.cluster import Cluster
from probestore.guard import DataProvenance, ExitHead, GuardArtifact
from probestore.guard.fingerprint import ModelFingerprint
from probestore.recipes.labeler import label_rows
from probestore.recipes.schema import Recipe
from probestore.store import Store
from probestore.training.evaluation import measure_guard
from probestore.training.guarantee_spec import GuaranteeSpec
from probestore.training.labeled_activations import LabeledActivations
from probestore.training.metrics import compute_guard_metrics, compute_tradeoff, find_confident_errors
from probestore.training.results import LayerRecord, TrainingResults
from probestore.training.selection import ModelSelector, ProbeCandidate
from probestore.training.splits import Mask, Partition, Splits


@dataclass(frozen=True)
class TrainedGuard:
    """A certified guard, with the data that made it."""

    guard: GuardArtifact
    activations: LabeledActivations
    splits: Splits
    row_mask: Mask  # the labeled rows that the protocol keeps
    partition: Partition
    spec: GuaranteeSpec
    layer_candidates: list[ProbeCandidate]  # each layer's best probe before any generated token

    @property
    def c_value(self) -> float:
        """The C of the guard's first exit."""
        return _select_best_candidate(self.layer_candidates).c_value

    def compute_results(self) -> TrainingResults:
        """Measure the guard and each layer's probe. Nothing else reads the test rows."""
        guard, activations, splits, test_sample = self.guard, self.activations, self.splits, self.partition.test
        return {
            **measure_guard(guard, activations, test_sample, splits.groups, guard.provenance.group_column),
            "C": self.c_value,
            "rows": {name: int((splits.get_mask(name) & self.row_mask).sum()) for name in SPLIT_FRACTIONS},
            "layers": [
                self._measure_layer(*pair) for pair in zip(self.layer_candidates, self._certify_layers(), strict=True)
            ],
            "tradeoff": compute_tradeoff(activations, test_sample.rows, guard.exit_heads[0]),
            "mistakes": find_confident_errors(
                activations, test_sample.representatives, guard.exit_heads, guard.certificate
            ),
        }

    def _certify_layers(self) -> list[Certificate]:
        """The certificate that each layer's probe would get alone."""
        candidates, calibration = self.layer_candidates, self.partition.calibration
        exit_heads = [candidate.exit_head for candidate in candidates]
        _, layer_scores = self.activations.score_exits(exit_heads, calibration.rows, self.spec)
        sequences = [
            self.spec.plan_tests(candidate.scores, candidate.outcomes, calibration) for candidate in candidates
        ]
        masks = [calibration.is_representative] * len(candidates)
        return self.spec.certify_columns(list(layer_scores.scores), list(layer_scores.correct), sequences, masks)

    def _measure_layer(self, candidate: ProbeCandidate, certificate: Certificate) -> LayerRecord:
        exit_heads = [candidate.exit_head]
        metrics = compute_guard_metrics(self.activations, self.partition.test.rows, exit_heads, certificate)
        return {
            "layer": candidate.exit_head.layer,
            "C": candidate.c_value,
            "select_merit": candidate.merit,
            "coverage": metrics["coverage"],
            "consistency": metrics["consistency"],
            "cost_reduction": metrics["cost_reduction"],
            "accuracy_loss": metrics["accuracy_loss"],
            "intervals": metrics["intervals"],
        }


def train_guard(
    recipe: Recipe,
    table: pa.Table,
    store: Store,
    splits: Splits,
    spec: GuaranteeSpec,
    model_fingerprint: ModelFingerprint,
    cluster: Cluster,
    *,
    protocol: str = "traffic",
    group_column: str | None = None,
    truncate: bool = False,
    device: str = "auto",
) -> TrainedGuard:
    """Train a guard on the rows of `table`, which are the first rows of `store`. Writes nothing and loads no model.

    Each layer is fitted as one task of `cluster`, on `device`. `group_column` and `truncate` are those that `splits`
    and `store` were made with. With `protocol="paper"`, only the rows of the paper's filtered protocol are used.
    """
    row_mask = recipe.behavior.find_labeled_rows(table)
    partition = splits.partition_rows(row_mask)
    labels = label_rows(recipe, table, store.records.slice(0, len(table)), partition.train_mask)
    activations = LabeledActivations(store, labels, row_mask)
    if protocol == "paper":
        row_mask = row_mask & labels.filtered_protocol_mask
        partition = splits.partition_rows(row_mask)

    selector = ModelSelector(activations, splits, partition, spec)
    candidates_by_exit = selector.fit_candidates(cluster, device)
    exit_heads, certificate = _certify_best_policy(selector, list(map(_select_best_candidate, candidates_by_exit)))
    provenance = DataProvenance(
        splits.seed,
        group_column,
        splits.get_row_hashes(splits.get_mask("train", "select")),
        splits.get_row_hashes(splits.get_mask("calibrate")),
        covers_requests=group_column is None,
    )
    guard = GuardArtifact(
        recipe=recipe,
        label_state=labels.label_encoder_state,
        truncate=truncate,
        model=model_fingerprint,
        exit_heads=exit_heads,
        certificate=certificate,
        protocol=protocol,
        provenance=provenance,
    )
    return TrainedGuard(guard, activations, splits, row_mask, partition, spec, candidates_by_exit[0])


def _select_best_candidate(candidates: list[ProbeCandidate]) -> ProbeCandidate:
    return max(candidates, key=lambda candidate: candidate.merit)


def _certify_best_policy(
    selector: ModelSelector, exit_candidates: list[ProbeCandidate]
) -> tuple[tuple[ExitHead, ...], Certificate]:
    """The policies divide one significance level, so the calibration rows may choose between them."""
    activations, calibration = selector.activations, selector.partition.calibration
    policies = [
        (exit_heads, activations.certify_exits(exit_heads, calibration, selector.spec, sequence))
        for exit_heads, sequence in selector.build_policies(exit_candidates)
    ]
    return max(
        policies,
        key=lambda policy: compute_guard_metrics(activations, calibration.rows, *policy)["cost_reduction"] or 0,
    )
