"""Certificates for one column of scores or for many. docs/guarantee.md states and proves the guarantee."""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from probestore.calibration.binomial import compute_critical_error_count, compute_delta, compute_min_sample_size
from probestore.calibration.certificate import Certificate, Rule, validate_calibration_settings
from probestore.calibration.labeled_scores import LabeledScores
from probestore.calibration.sample_size import estimate_additional_rows
from probestore.calibration.sequences import TestSequence, build_threshold_sequence
from probestore.calibration.splits import one_per_group
from probestore.calibration.threshold_search import find_certified_thresholds, find_empirical_thresholds
from probestore.errors import InvalidInputError


def calibrate(
    scores: ArrayLike,
    correct: ArrayLike,
    target: float = 0.9,
    confidence: float = 0.9,
    rule: Rule = "certified",
    candidates: TestSequence | ArrayLike | None = None,
    groups: Iterable[Any] | None = None,
) -> Certificate:
    """Find a low threshold at which acting is correct for at least `target` of the selected requests.

    Args:
        scores: The calibration rows' scores, [rows]. -inf is never selected. CUDA scores stay on their device.
        correct: Whether acting on each row is correct.
        target: The consistency to certify.
        confidence: The probability, over the calibration sample, with which the certificate holds.
        rule: "certified", or "empirical" for the paper's Eq. 3, which guarantees nothing.
        candidates: The result of `plan_candidates`, or thresholds. They must not depend on these rows. The empirical
            rule ignores them.
        groups: Each row's group. One random row of each is used, and the guarantee is for a random new group.

    Returns:
        A certificate for consistency. Its threshold is inf if none passes.

    Raises:
        InvalidInputError: A score is NaN, the shapes differ, or a setting is out of range.

    Example:
        certificate = calibrate(margins, predictions == labels, target=0.95)
    """
    validate_calibration_settings(target, confidence, rule)
    column, sequences = _sample_groups(LabeledScores.from_column(scores, correct), groups), None
    if rule == "certified" and candidates is not None:
        sequences = [candidates if isinstance(candidates, TestSequence) else build_threshold_sequence(candidates)]
    return _certify_consistency(column, float(target), float(confidence), rule, sequences)[0]


def calibrate_recall(
    scores: ArrayLike,
    positive: ArrayLike,
    target: float = 0.9,
    confidence: float = 0.9,
    rule: Rule = "certified",
    groups: Iterable[Any] | None = None,
) -> Certificate:
    """Find the highest threshold that at least `target` of the positive requests reach.

    `positive` marks the rows that must be detected, and only their scores matter. The other arguments and the errors
    are those of `calibrate`.

    Returns:
        A certificate for recall. Its threshold is inf if there are too few positive rows.

    Example:
        certificate = calibrate_recall(probe.margin_for(x, 1), y == "unsafe", target=0.95)
    """
    validate_calibration_settings(target, confidence, rule)
    column = _sample_groups(LabeledScores.from_column(scores, positive, "positive"), groups)
    return _certify_recall(column, float(target), float(confidence), rule)[0]


def calibrate_columns(
    scores: Any,
    correct: Any,
    target: float = 0.9,
    confidence: float = 0.9,
    rule: Rule = "certified",
    sequences: Sequence[TestSequence] | None = None,
) -> list[Certificate]:
    """`calibrate` for each column of `scores` [columns, rows], with all columns searched together.

    `correct` has the same shape, or [rows]. `sequences` has each column's `candidates`. Each certificate holds on its
    own: choosing among them by their results voids the guarantee.
    """
    validate_calibration_settings(target, confidence, rule)
    columns = LabeledScores.from_columns(scores, correct)
    if sequences is not None and len(sequences) != columns.column_count:
        raise InvalidInputError(
            f"sequences must have one item for each of the {columns.column_count} columns, not {len(sequences)}"
        )
    return _certify_consistency(columns, float(target), float(confidence), rule, sequences)


def calibrate_recall_columns(
    scores: Any, positive: Any, target: float = 0.9, confidence: float = 0.9, rule: Rule = "certified"
) -> list[Certificate]:
    """`calibrate_recall` for each column of `scores` [columns, rows].

    `positive` is [rows], which takes one search, or has the shape of `scores`, which takes one for each column.
    """
    validate_calibration_settings(target, confidence, rule)
    columns = LabeledScores.from_columns(scores, positive, "positive")
    batches = [columns]
    if columns.flags.ndim == 2:
        batches = [LabeledScores(row[None], flags) for row, flags in zip(columns.scores, columns.flags, strict=True)]
    return [item for batch in batches for item in _certify_recall(batch, float(target), float(confidence), rule)]


def _sample_groups(column: LabeledScores, groups: Any) -> LabeledScores:
    if groups is None:
        return column
    groups = groups if hasattr(groups, "__len__") else list(groups)
    if len(groups) != column.row_count:
        raise InvalidInputError(
            f"groups must have one value for each of the {column.row_count} rows, not {len(groups)}"
        )
    return column.take_rows(one_per_group(groups))


def _certify_consistency(
    columns: LabeledScores, target: float, confidence: float, rule: Rule, sequences: Sequence[TestSequence] | None
) -> list[Certificate]:
    if rule == "empirical":
        thresholds = find_empirical_thresholds(columns, target)
    else:
        thresholds = find_certified_thresholds(columns, target, confidence, sequences)
    _, (selected_counts,), (error_counts,) = columns.count_at_thresholds(thresholds[None])
    additional_counts: dict[int, int | None] = {}
    if rule == "certified" and (indices := np.flatnonzero(selected_counts == 0).tolist()):
        estimates = estimate_additional_rows(columns.take_columns(indices), target, confidence)
        additional_counts = dict(zip(indices, estimates, strict=True))
    results = zip(thresholds.tolist(), selected_counts.tolist(), error_counts.tolist(), strict=True)
    settings = rule, target, confidence, columns.row_count
    return [
        Certificate(threshold, "consistency", *settings, selected_count, error_count, additional_counts.get(index))
        for index, (threshold, selected_count, error_count) in enumerate(results)
    ]


def _certify_recall(columns: LabeledScores, target: float, confidence: float, rule: Rule) -> list[Certificate]:
    """`columns.flags` is [rows]."""
    positives, delta = columns.take_rows(columns.flags), compute_delta(confidence)
    positive_count, additional_count = positives.row_count, None
    if rule == "empirical":
        rank = math.ceil(Fraction(str(target)) * positive_count)
    else:
        rank = positive_count - int(compute_critical_error_count(positive_count, target, delta))
        if (missing_count := compute_min_sample_size(target, delta) - positive_count) > 0:
            additional_count = math.ceil(missing_count * max(columns.row_count, 1) / max(positive_count, 1))
    thresholds, miss_counts = np.full(columns.column_count, math.inf), np.full(columns.column_count, positive_count)
    if 0 < rank <= positive_count:
        rank_scores, detected_counts, _ = positives.count_at_ranks(rank)
        is_finite = np.isfinite(rank_scores)
        thresholds[is_finite], miss_counts[is_finite] = (
            rank_scores[is_finite],
            positive_count - detected_counts[is_finite],
        )
    settings = rule, target, confidence, columns.row_count
    return [
        Certificate(threshold, "recall", *settings, positive_count, miss_count, additional_count)
        for threshold, miss_count in zip(thresholds.tolist(), miss_counts.tolist(), strict=True)
    ]
