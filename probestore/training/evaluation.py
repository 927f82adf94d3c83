"""Measures a guard on test rows, and tests its certificate against them."""

from typing import cast

import numpy as np
import pyarrow.compute as pc

from probestore.calibration.verdict import compute_verdict
from probestore.guard import GuardArtifact
from probestore.training.guarantee_spec import GuaranteeSpec
from probestore.training.labeled_activations import LabeledActivations
from probestore.training.metrics import compute_guard_metrics
from probestore.training.results import (
    CertificateRecord,
    CompletionStatistics,
    GuardDescription,
    GuardResults,
    RowReference,
    Unit,
    UnitMetrics,
    VerdictRecord,
)
from probestore.training.splits import HeldOutRows, IndexArray, Mask

_MAX_EXAMPLE_ROWS = 3


def measure_guard(
    guard: GuardArtifact,
    activations: LabeledActivations,
    test_sample: HeldOutRows,
    group_hashes: IndexArray,
    group_column: str | None,
) -> GuardResults:
    """`group_hashes` has an entry for every row of `activations`, and comes from `group_column` if that is set."""

    def measure_unit(unit: Unit, rows: IndexArray) -> UnitMetrics:
        return {"unit": unit, **compute_guard_metrics(activations, rows, guard.exit_heads, guard.certificate)}

    test_metrics = measure_unit("request" if group_column is None else "group", test_sample.rows)
    prompt_metrics, rows_by_unit = None, {test_metrics["unit"]: test_sample.rows}
    if group_column is not None:
        test_metrics["group_column"] = group_column
    elif test_sample.has_repeats:
        prompt_metrics = measure_unit("prompt", test_sample.representatives)
        rows_by_unit["prompt"] = test_sample.representatives
    if group_column is None and not guard.provenance.covers_requests:
        rows_by_unit = {"prompt": test_sample.representatives}
    return {
        **_describe_guard(guard),
        "test": test_metrics,
        "test_new_prompts": prompt_metrics,
        "verdict": _verify_certificate(guard, activations, rows_by_unit, group_hashes),
        "completions": _count_completions(activations),
    }


def _verify_certificate(
    guard: GuardArtifact,
    activations: LabeledActivations,
    rows_by_unit: dict[Unit, IndexArray],
    group_hashes: IndexArray,
) -> VerdictRecord:
    spec = GuaranteeSpec(recall=guard.certificate.metric == "recall")
    outcomes_by_unit: dict[str, tuple[Mask, IndexArray]] = {}
    for unit, rows in rows_by_unit.items():
        decisions = activations.compute_decisions(guard.exit_heads, rows, guard.certificate)
        outcomes = spec.compute_outcomes(activations.labels, rows, decisions.predicted)
        is_counted, is_success = (outcomes, decisions.is_selected) if spec.recall else (decisions.is_selected, outcomes)
        outcomes_by_unit[unit] = is_success[is_counted], group_hashes[rows[is_counted]]
    return cast(VerdictRecord, compute_verdict(guard.certificate, outcomes_by_unit))


def _count_completions(activations: LabeledActivations) -> CompletionStatistics:
    labels, is_labeled = activations.labels, activations.is_labeled
    class_counts = np.bincount(labels.targets[is_labeled] + 1, minlength=len(labels.classes) + 1).tolist()
    is_truncated = np.zeros(len(is_labeled), bool)
    if activations.forward_pass_counts is not None:
        stop_reasons = activations.store.records["stop_reason"].slice(0, len(is_labeled))
        is_truncated = pc.equal(stop_reasons, "length").to_numpy(zero_copy_only=False)

    def list_examples(mask: Mask) -> list[RowReference]:
        return [{"row": row} for row in np.flatnonzero(mask & is_labeled)[:_MAX_EXAMPLE_ROWS].tolist()]

    return {
        "classes": dict(zip(labels.classes, class_counts[1:], strict=True)),
        "unlabeled": int((~is_labeled).sum()),
        "unparsed": class_counts[0],
        "unparsed_examples": list_examples(labels.targets < 0),
        "hit_length_limit": int(is_truncated.sum()),
        "hit_length_limit_examples": list_examples(is_truncated),
    }


def _get_certified_units(guard: GuardArtifact) -> list[Unit]:
    if guard.provenance.group_column is not None:
        return ["group"]
    return ["request", "prompt"] if guard.provenance.covers_requests else ["prompt"]


def _describe_guard(guard: GuardArtifact) -> GuardDescription:
    return {
        "recipe": guard.recipe.name,
        "action": {"kind": guard.recipe.action.kind, "on": guard.recipe.action.on},
        "model": guard.model.name,
        "compute_dtype": guard.model.compute_dtype,
        "protocol": guard.protocol,
        "seed": guard.provenance.seed,
        "layer": guard.exit_heads[0].layer,
        "certificate": cast(CertificateRecord, guard.certificate.to_dict()),
        "certified_units": _get_certified_units(guard),
        "group_column": guard.provenance.group_column,
    }
