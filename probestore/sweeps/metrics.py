"""The metrics of one trial, from logits. Calibration and the guard's metrics are those of `probestore.training`."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from probestore.calibration.metrics import auroc
from probestore.calibration.sequences import TestSequence
from probestore.kernels.arrays import as_array
from probestore.probes.linear import compute_class_margin
from probestore.sweeps.datasets import SplitIndices, SweepDataset
from probestore.sweeps.methods import Logits
from probestore.sweeps.scoring import LOWEST_LOGIT, make_finite, score_logits
from probestore.training.guarantee_spec import GuaranteeSpec
from probestore.training.metrics import compute_cost_reduction, estimate_metrics
from probestore.training.splits import IndexArray, Mask

# The table's metric columns, in order. Each has a second column, NAME_2sd.
METRIC_COLUMNS = (
    "consistency",
    "precision",
    "recall",
    "auroc",
    "correlation_with_correctness",
    "correlation_with_length",
    "certified_coverage",
    "certified_consistency",
    "certified_accuracy_loss",
    "certified_cost_reduction",
    "empirical_coverage",
    "empirical_consistency",
    "empirical_accuracy_loss",
    "empirical_cost_reduction",
)

type Metrics = dict[str, float | None]  # None or NaN where undefined


@dataclass(frozen=True)
class TrialEvaluator:
    """Measures one method and C. `splits` and `logits` have an entry for each seed."""

    dataset: SweepDataset
    splits: Sequence[SplitIndices]
    logits: Sequence[Logits]

    def compute_metrics(self, spec: GuaranteeSpec, sequences: Sequence[TestSequence | None]) -> Metrics:
        """Each metric's mean and spread over the seeds, with no threshold and under both rules."""
        test_logits = [logits[split.test_rows] for logits, split in zip(self.logits, self.splits, strict=True)]
        predictions, _ = score_logits(test_logits, len(self.dataset.classes))
        unthresholded_metrics = [
            self._measure_predictions(as_array(logits), predicted, split.test_rows)
            for logits, predicted, split in zip(test_logits, predictions, self.splits, strict=True)
        ]
        certified_metrics = self._measure_rule(spec, sequences, test_logits, self.dataset.alarm_class)
        # The paper's empirical rule acts on every class.
        empirical_spec = replace(spec, rule="empirical", recall=False)
        empirical_metrics = self._measure_rule(empirical_spec, sequences, test_logits, None)
        return {
            name: value
            for seed_metrics in (unthresholded_metrics, certified_metrics, empirical_metrics)
            for name, value in _aggregate_over_seeds(seed_metrics).items()
        }

    def _measure_predictions(self, logits: NDArray, predicted: IndexArray, rows: IndexArray) -> Metrics:
        dataset, labels = self.dataset, self.dataset.labels
        targets, class_logits = labels.targets[rows], as_array(make_finite(logits[:, : len(labels.classes)]))
        is_correct = predicted == targets
        metrics: Metrics = {"consistency": _compute_rate(is_correct)}
        metrics |= _compute_detection_metrics(class_logits, predicted, targets, dataset.positive_class)
        if labels.gold is not None:
            gold = labels.gold[rows]
            metrics["correlation_with_correctness"] = _correlate(is_correct[gold >= 0], (targets == gold)[gold >= 0])
        if "passes" in dataset:
            metrics["correlation_with_length"] = _correlate(is_correct, dataset["passes"][rows])
        return metrics

    def _measure_rule(
        self,
        spec: GuaranteeSpec,
        sequences: Sequence[TestSequence | None],
        test_logits: Sequence[Logits],
        alarm_class: int | None,
    ) -> list[Metrics]:
        """Calibrate all seeds in one call, and measure each threshold on its seed's test rows."""
        labels, samples = self.dataset.labels, [split.calibration for split in self.splits]
        calibration_logits = [logits[sample.rows] for logits, sample in zip(self.logits, samples, strict=True)]
        predictions, scores = score_logits(calibration_logits, len(labels.classes), alarm_class)
        outcomes = [
            spec.compute_outcomes(labels, sample.rows, predicted)
            for sample, predicted in zip(samples, predictions, strict=True)
        ]
        certificates = spec.certify_columns(
            scores, outcomes, sequences, [sample.is_representative for sample in samples]
        )
        predictions, scores = score_logits(test_logits, len(labels.classes), alarm_class)
        return [
            self._measure_actions(spec.rule, split.test_rows, certificate.acts_on(as_array(test_scores)), predicted)
            for split, certificate, predicted, test_scores in zip(
                self.splits, certificates, predictions, scores, strict=True
            )
        ]

    def _measure_actions(self, rule: str, rows: IndexArray, is_selected: Mask, predicted: IndexArray) -> Metrics:
        estimates = estimate_metrics(replace(self.dataset.labels, alarm=None), rows, is_selected, predicted)
        metrics = {f"{rule}_{name}": estimate.value for name, estimate in estimates.items()}
        if "passes" in self.dataset:
            metrics[f"{rule}_cost_reduction"] = compute_cost_reduction(self.dataset["passes"][rows], is_selected)
        return metrics


def _aggregate_over_seeds(seed_metrics: Sequence[Mapping[str, float | None]]) -> Metrics:
    """Each column's mean, and twice its standard deviation, over the seeds on which it is defined."""
    summary: Metrics = {}
    for name in filter(seed_metrics[0].__contains__, METRIC_COLUMNS):
        values = np.array([metrics[name] for metrics in seed_metrics], float)
        values = values[~np.isnan(values)]
        summary[name] = float(values.mean()) if len(values) else None
        summary[f"{name}_2sd"] = 2 * float(values.std(ddof=1)) if len(values) > 1 else None
    return summary


def _compute_detection_metrics(
    logits: NDArray, predicted: IndexArray, targets: IndexArray, positive_class: int | None
) -> Metrics:
    """Precision, recall and AUROC of `positive_class`, or their means over the classes that occur."""
    class_metrics = []
    for class_index in np.unique(targets[targets >= 0]).tolist() if positive_class is None else [positive_class]:
        is_predicted, is_positive = predicted == class_index, targets == class_index
        margins = np.where(predicted < 0, LOWEST_LOGIT, compute_class_margin(logits, class_index))
        precision, recall = _compute_rate(is_positive[is_predicted]), _compute_rate(is_predicted[is_positive])
        class_metrics.append([precision, recall, auroc(margins, is_positive)])
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        means = np.nanmean(np.array(class_metrics, float).reshape(-1, 3), axis=0).tolist()
    return dict(zip(("precision", "recall", "auroc"), means, strict=True))


def _compute_rate(flags: Mask) -> float | None:
    return float(flags.mean()) if len(flags) else None


def _correlate(first: NDArray, second: NDArray) -> float | None:
    return float(np.corrcoef(first, second)[0, 1]) if len(first) and first.std() and second.std() else None
