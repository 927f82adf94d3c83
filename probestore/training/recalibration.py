"""Evaluates or recalibrates an existing guard on other rows. Its probes are never refitted."""

from dataclasses import dataclass, replace

from probestore.calibration.splits import SPLIT_FRACTIONS
from probestore.guard import GuardArtifact
from probestore.training.evaluation import measure_guard
from probestore.training.guarantee_spec import GuaranteeSpec
from probestore.training.labeled_activations import LabeledActivations
from probestore.training.results import EVALUATION_FORMAT, RESULTS_VERSION, EvaluationResults
from probestore.training.splits import HeldOutRows, Mask, Splits


@dataclass(frozen=True)
class EvaluationDataset:
    activations: LabeledActivations
    splits: Splits
    is_unseen: Mask  # false for the groups that the guard was made from
    group_column: str | None

    def sample_rows(self, *split_names: str) -> HeldOutRows:
        return self.splits.sample_unused_rows(self.activations.is_labeled, self.is_unseen, *split_names)


def evaluate_guard(guard: GuardArtifact, dataset: EvaluationDataset, test_only: bool = False) -> EvaluationResults:
    """Measure `guard` on the unseen rows of every split, or with `test_only` of the test split."""
    unseen_sample = dataset.sample_rows(*SPLIT_FRACTIONS)
    test_sample = dataset.sample_rows("test") if test_only else unseen_sample
    is_excluded = ~dataset.is_unseen & dataset.activations.is_labeled
    is_excluded[unseen_sample.rows] = False
    return {
        "format": EVALUATION_FORMAT,
        "version": RESULTS_VERSION,
        **measure_guard(guard, dataset.activations, test_sample, dataset.splits.groups, dataset.group_column),
        "rows_left_out": int(is_excluded.sum()),
    }


def recalibrate_guard(guard: GuardArtifact, dataset: EvaluationDataset, spec: GuaranteeSpec) -> GuardArtifact:
    """Return `guard` with a certificate from the unseen rows outside the test split."""
    calibration_sample, splits = dataset.sample_rows("train", "select", "calibrate"), dataset.splits
    provenance = replace(
        guard.provenance,
        calibrated_hashes=splits.get_row_hashes(dataset.is_unseen & ~splits.get_mask("test")),
        group_column=dataset.group_column,
        covers_requests=not dataset.group_column,
    )
    certificate = dataset.activations.certify_exits(guard.exit_heads, calibration_sample, spec)
    return replace(guard, certificate=certificate, protocol="traffic", provenance=provenance)
