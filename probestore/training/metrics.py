"""The metrics of a guard's decisions on held-out rows."""

from collections.abc import Sequence

import numpy as np

from probestore.calibration.certificate import Certificate
from probestore.calibration.metrics import Estimate, paired_difference, proportion, tradeoff_curve
from probestore.guard import ExitHead
from probestore.recipes.labels import Labels
from probestore.training.guarantee_spec import GuaranteeSpec
from probestore.training.labeled_activations import LabeledActivations
from probestore.training.results import ErrorRecord, EstimateRecord, GuardMetrics, OperatingPointRecord
from probestore.training.splits import IndexArray, Mask

_MAX_ERROR_RECORDS = 5


def compute_guard_metrics(
    activations: LabeledActivations, rows: IndexArray, exit_heads: Sequence[ExitHead], certificate: Certificate
) -> GuardMetrics:
    """The metrics of the guard on `rows`. The intervals assume that `rows` are independent."""
    labels, decisions = activations.labels, activations.compute_decisions(exit_heads, rows, certificate)
    is_selected, predicted = decisions.is_selected, decisions.predicted
    is_correct = labels.targets[rows] == predicted
    estimates = estimate_metrics(labels, rows, is_selected, predicted)
    estimates = {name: estimate for name, estimate in estimates.items() if estimate.value is not None}
    values = {name: estimate.value for name, estimate in estimates.items()}
    cost_reduction = token_reduction = None
    if len(rows) and activations.forward_pass_counts is not None:
        pass_counts = activations.forward_pass_counts[rows]
        decode_steps = np.array([head.decode_step for head in exit_heads])[decisions.exit_indices]
        token_counts = activations.store.records["own_tokens"].to_numpy()[rows] + pass_counts - 1
        cost_reduction = compute_cost_reduction(pass_counts, is_selected, decode_steps)
        token_reduction = _count_skipped_passes(pass_counts, is_selected, decode_steps) / int(token_counts.sum())

    def estimate_consistency(mask: Mask) -> EstimateRecord:
        return _serialize_estimate(_estimate_rate(is_correct[mask]))

    return {
        "rows": len(rows),
        "coverage": values.get("coverage"),
        "consistency": values.get("consistency"),
        "accuracy_before": values.get("accuracy_before"),
        "accuracy_after": values.get("accuracy_after"),
        "accuracy_loss": values.get("accuracy_loss"),
        "recall": values.get("recall"),
        "failure_rate_before": values.get("failure_rate_before"),
        "failure_rate_after": values.get("failure_rate_after"),
        "benign_blocked": values.get("benign_blocked"),
        "cost_reduction": cost_reduction,
        "token_reduction": token_reduction,
        "exits": [
            {
                "after": head.decode_step,
                "layer": head.layer,
                "consistency": estimate_consistency(decisions.exit_indices == exit_index),
            }
            for exit_index, head in enumerate(exit_heads)
        ],
        "intervals": {name: [estimate.low, estimate.high] for name, estimate in estimates.items()},
        "consistency_by_class": {
            labels.classes[class_index]: estimate_consistency(is_selected & (predicted == class_index))
            for class_index in np.unique(predicted[is_selected])
        },
    }


def estimate_metrics(labels: Labels, rows: IndexArray, is_selected: Mask, predicted: IndexArray) -> dict[str, Estimate]:
    """The effect of acting on `rows[is_selected]` with the classes in `predicted`, by metric name."""
    targets = labels.targets[rows]
    is_correct = targets == predicted
    estimates = {"coverage": _estimate_rate(is_selected), "consistency": _estimate_rate(is_correct[is_selected])}
    if labels.alarm is not None:
        is_failure = GuaranteeSpec(recall=True).compute_outcomes(labels, rows, predicted)
        estimates["recall"] = _estimate_rate(is_selected[is_failure])
        estimates["failure_rate_before"] = _estimate_rate(is_failure)
        estimates["failure_rate_after"] = _estimate_rate(is_failure & ~is_selected)
        estimates["benign_blocked"] = _estimate_rate(is_selected[labels.alarm.is_benign[rows]])
    elif labels.gold is not None:
        gold = labels.gold[rows]
        is_correct_before = (targets == gold)[gold >= 0]
        is_correct_after = (np.where(is_selected, predicted, targets) == gold)[gold >= 0]
        estimates["accuracy_before"] = _estimate_rate(is_correct_before)
        estimates["accuracy_after"] = _estimate_rate(is_correct_after)
        estimates["accuracy_loss"] = paired_difference(is_correct_before, is_correct_after)
    return estimates


def compute_cost_reduction(
    pass_counts: IndexArray, is_selected: Mask, decode_steps: IndexArray | int = 0
) -> float | None:
    """The fraction of forward passes that exits at `decode_steps` skip. None for no rows."""
    if not len(pass_counts):
        return None
    return _count_skipped_passes(pass_counts, is_selected, decode_steps) / int(pass_counts.sum())


def compute_tradeoff(
    activations: LabeledActivations, rows: IndexArray, exit_head: ExitHead
) -> list[OperatingPointRecord]:
    """Coverage and consistency of `exit_head` alone, from the highest threshold to the lowest."""
    _, exit_scores = activations.score_exits([exit_head], rows, GuaranteeSpec())
    return [
        {
            "threshold": point.threshold,
            "coverage": _serialize_estimate(point.coverage),
            "consistency": _serialize_estimate(point.consistency),
        }
        for point in tradeoff_curve(exit_scores.scores[0], exit_scores.correct[0])
    ]


def find_confident_errors(
    activations: LabeledActivations, rows: IndexArray, exit_heads: Sequence[ExitHead], certificate: Certificate
) -> list[ErrorRecord]:
    """The incorrect actions with the highest scores."""
    decisions, targets = activations.compute_decisions(exit_heads, rows, certificate), activations.labels.targets[rows]
    error_indices = np.flatnonzero(decisions.is_selected & (decisions.predicted != targets))
    class_names = [*activations.labels.classes, None]
    return [
        {
            "row": int(rows[index]),
            "predicted": class_names[decisions.predicted[index]],
            "observed": class_names[targets[index]],
            "score": float(decisions.scores[index]),
        }
        for index in error_indices[np.argsort(-decisions.scores[error_indices])[:_MAX_ERROR_RECORDS]]
    ]


def _count_skipped_passes(pass_counts: IndexArray, is_selected: Mask, decode_steps: IndexArray | int) -> int:
    """An exit costs the pass over the prompt, and one pass for each token generated before it."""
    return int((pass_counts - 1 - decode_steps)[is_selected].sum())


def _estimate_rate(flags: Mask) -> Estimate:
    return proportion(int(flags.sum()), len(flags))


def _serialize_estimate(estimate: Estimate) -> EstimateRecord:
    return {"value": estimate.value, "low": estimate.low, "high": estimate.high, "rows": estimate.rows}
