"""Finds each column's consistency threshold. The scores stay on their device: the host gets the candidates' counts."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from probestore.calibration.binomial import compute_delta, compute_p_value
from probestore.calibration.labeled_scores import LabeledScores
from probestore.calibration.sequences import (
    MAX_RANKED_ROWS,
    TestSequence,
    build_default_sequence,
    get_full_coverage_threshold,
    plan_candidates,
)
from probestore.kernels.arrays import as_array

# For each candidate: its threshold, which is inf if it must not be chosen, and its selected and error counts.
CandidateCounts = tuple[NDArray, NDArray, NDArray]


def find_empirical_thresholds(columns: LabeledScores, target: float) -> NDArray[np.float64]:
    """The paper's Eq. 3, among the finite scores."""
    thresholds = columns.find_lowest_thresholds(target).threshold
    for index in np.flatnonzero(thresholds == -math.inf).tolist():
        finite_rows = columns.take_columns([index]).take_rows(columns.scores[index] > -math.inf)
        thresholds[index] = finite_rows.find_lowest_thresholds(target).threshold[0]
    return thresholds


def find_certified_thresholds(
    columns: LabeledScores, target: float, confidence: float, sequences: Sequence[TestSequence] | None
) -> NDArray[np.float64]:
    """The lowest threshold that passes in each column's sequence, or inf. Each kind of candidate takes one search."""
    delta, thresholds = compute_delta(confidence), np.full(columns.column_count, math.inf)
    if sequences is None and columns.row_count <= MAX_RANKED_ROWS:
        sequences = [build_default_sequence(columns.row_count, target, delta)] * columns.column_count
    elif sequences is None:
        sequences, columns = _plan_on_holdout_rows(columns, target, confidence)
    for kind, count_candidates in (("threshold", _count_at_thresholds), ("rank", _count_at_ranks)):
        indices = [index for index, item in enumerate(sequences) if item.kind == kind and len(item.candidates)]
        if indices and columns.row_count:
            all_counts = count_candidates(columns.take_columns(indices), [sequences[index] for index in indices])
            for index, (candidates, selected_counts, error_counts) in zip(indices, all_counts, strict=True):
                is_passed = sequences[index].run_tests(compute_p_value(error_counts, selected_counts, target), delta)
                thresholds[index] = candidates[is_passed].min(initial=math.inf)
    return thresholds


def _plan_on_holdout_rows(
    columns: LabeledScores, target: float, confidence: float
) -> tuple[list[TestSequence], LabeledScores]:
    """Sequences from a few holdout rows, and the other rows. Testing every rank of so many rows would need a sort."""
    holdout_count = min(columns.row_count // 20, MAX_RANKED_ROWS)
    holdout_rows = np.random.default_rng(0).choice(columns.row_count, holdout_count, replace=False)
    holdout, is_tested = columns.take_rows(holdout_rows), np.ones(columns.row_count, dtype=bool)
    is_tested[holdout_rows] = False
    sequences = [
        plan_candidates(*holdout.get_column(index), columns.row_count - holdout_count, target, confidence)
        for index in range(columns.column_count)
    ]
    return sequences, columns.take_rows(is_tested)


def _count_at_thresholds(columns: LabeledScores, sequences: Sequence[TestSequence]) -> Iterator[CandidateCounts]:
    lengths = [len(sequence.candidates) for sequence in sequences]
    padded_thresholds = np.full((max(lengths), len(sequences)), math.inf)
    for index, sequence in enumerate(sequences):
        padded_thresholds[: lengths[index], index] = sequence.candidates
    thresholds, selected_counts, error_counts = columns.count_at_thresholds(padded_thresholds)
    for index, length in enumerate(lengths):
        yield thresholds[:length, index], selected_counts[:length, index], error_counts[:length, index]


def _count_at_ranks(columns: LabeledScores, sequences: Sequence[TestSequence]) -> Iterator[CandidateCounts]:
    ranks_by_sequence = {sequence: sequence.candidates.clip(max=columns.row_count) for sequence in set(sequences)}
    is_shared = len(ranks_by_sequence) == 1
    all_ranks = ranks_by_sequence[sequences[0]] if is_shared else np.unique(np.hstack([*ranks_by_sequence.values()]))
    all_counts = columns.count_at_ranks(all_ranks)
    for index, sequence in enumerate(sequences):
        ranks = ranks_by_sequence[sequence]
        query_indices = slice(None) if is_shared else np.searchsorted(all_ranks, ranks)
        thresholds, tie_ends, error_counts = (counts[query_indices, index] for counts in all_counts)
        if (excess_counts := tie_ends - ranks).any():
            error_counts -= _count_excess_errors(columns, index, thresholds, excess_counts)
        thresholds[ranks == columns.row_count] = get_full_coverage_threshold(thresholds[-1])
        yield np.where((excess_counts == 0) & np.isfinite(thresholds), thresholds, math.inf), ranks, error_counts


def _count_excess_errors(columns: LabeledScores, index: int, thresholds: NDArray, excess_counts: NDArray) -> NDArray:
    """The errors among the last `excess_counts` rows that tie with each threshold, with ties in a random order."""
    scores, correct = columns.get_column(index)
    tied_scores = thresholds[excess_counts > 0]
    is_in_range = (scores >= float(tied_scores.min())) & (scores <= float(tied_scores.max()))
    scores, correct = as_array(scores[is_in_range]), as_array(correct[is_in_range])
    tied_rows = np.random.default_rng(0).permutation(np.flatnonzero(np.isin(scores, tied_scores)))
    tied_rows = tied_rows[np.argsort(-scores[tied_rows], kind="stable")]
    cumulative_errors = np.r_[0, np.cumsum(~correct[tied_rows])]
    stops = np.searchsorted(-scores[tied_rows], -thresholds, side="right")
    return cumulative_errors[stops] - cumulative_errors[stops - excess_counts]
