"""Test sequences: the candidates that the certified rule tests, and the fraction of delta that enters at each.

The procedure is the multi-start fixed-sequence test of Learn then Test (Angelopoulos et al., arXiv:2110.01052), in
which a passed test also hands its level to the next. A sequence never depends on the rows that it tests.
"""

from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from probestore.calibration.binomial import compute_critical_error_count, compute_delta, compute_min_sample_size
from probestore.calibration.error_curve import ErrorCurve, fit_error_curves
from probestore.calibration.labeled_scores import LabeledScores
from probestore.errors import InvalidInputError
from probestore.kernels.arrays import as_array
from probestore.probes.validation import to_outcomes, to_scores, validate_fractions

CandidateKind = Literal["threshold", "rank"]

# Above this row count, aligning tests with the binomial's steps gains nothing, and thresholds are faster to count.
MAX_RANKED_ROWS = 20_000
# Without select rows: positions in the sequence, as fractions of its length, and the weight that enters at each.
_DEFAULT_STARTS = (0.003, 0.01, 0.04, 0.12, 0.25, 0.4, 0.55, 0.7, 0.85, 1.0)
_DEFAULT_WEIGHTS = (0.02, 0.04, 0.12, 0.55, 0.07, 0.06, 0.04, 0.04, 0.03, 0.03)
_MAIN_START = 0.12
# With select rows, one start gets all the weight but these reserves, which matter if those rows are unrepresentative.
_RESERVE_STARTS = (0.01, 0.05, 0.2, 0.5, 0.75, 1.0)
_RESERVE_WEIGHT = 0.01
_MAX_THRESHOLDS = 500
_SIMULATION_COUNT = 400


@dataclass(frozen=True, eq=False)
class TestSequence:
    """Candidates in testing order, strictest first. `alpha_weights` has the fraction of delta that enters at each.

    A candidate is a threshold, or a rank: the number of highest-scoring calibration rows to select.
    """

    __test__ = False  # pytest collects classes by this name prefix

    kind: CandidateKind
    candidates: NDArray
    alpha_weights: NDArray

    def __post_init__(self) -> None:
        differences = np.diff(self.candidates)
        if not (differences > 0 if self.kind == "rank" else differences < 0).all():
            raise InvalidInputError(f"candidates of kind {self.kind!r} must be distinct, with the strictest first")
        if not ((self.alpha_weights >= 0).all() and self.alpha_weights.sum() <= 1 + 1e-9):
            raise InvalidInputError(
                f"alpha_weights must be non-negative and sum to at most 1, not to {self.alpha_weights.sum():g}"
            )
        self.candidates.flags.writeable = self.alpha_weights.flags.writeable = False

    def scale_alpha(self, fraction: float) -> TestSequence:
        """The same tests, on `fraction` of delta."""
        return TestSequence(self.kind, self.candidates, self.alpha_weights * fraction)

    def run_tests(self, p_values: NDArray, delta: float) -> NDArray[np.bool_]:
        """Which candidates pass. A pass carries its significance level to the next test, and a failure discards it."""
        is_passed, level, levels = np.zeros(len(p_values), dtype=bool), 0.0, self.alpha_weights * delta
        for start, stop in pairwise([*np.flatnonzero(levels), len(p_values)]):
            level += levels[start]
            is_passed[start:stop] = np.logical_and.accumulate(p_values[start:stop] <= level)
            level *= is_passed[stop - 1]
        return is_passed


def plan_candidates(
    scores: ArrayLike,
    correct: ArrayLike,
    rows: int,
    target: float = 0.9,
    confidence: float = 0.9,
    *,
    by_threshold: bool = False,
) -> TestSequence:
    """Build the `candidates` of `calibrate` from the select rows.

    Testing starts where simulated calibrations, on error curves fitted to the select rows, have the most coverage.

    Args:
        scores: The select rows' scores, [rows].
        correct: Whether acting on each of those rows is correct.
        rows: The number of calibration rows.
        target: As in `calibrate`.
        confidence: As in `calibrate`.
        by_threshold: Never use ranks, so that a candidate is the same threshold in several samples.

    Raises:
        InvalidInputError: A score is NaN, the shapes differ, or `target` or `confidence` is out of range.

    Example:
        candidates = plan_candidates(select_scores, select_correct, rows=len(scores))
        certificate = calibrate(scores, correct, candidates=candidates)
    """
    validate_fractions(target=target, confidence=confidence)
    scores, correct = map(as_array, to_outcomes(scores, correct))
    delta, finite_scores = compute_delta(confidence), np.sort(scores[np.isfinite(scores)])[::-1]
    level = delta * (1 - _RESERVE_WEIGHT * len(_RESERVE_STARTS))
    if not len(finite_scores) or rows < compute_min_sample_size(target, level):
        if by_threshold:
            return build_threshold_sequence(np.concatenate([finite_scores, np.zeros(1)]))
        return build_default_sequence(min(rows, MAX_RANKED_ROWS), target, delta)
    # A rank that splits equal scores is not a threshold, and a larger sample has more ties.
    has_ties = (1 - len(np.unique(finite_scores)) / len(scores)) * max(1, rows / len(scores)) > 0.1
    kind: CandidateKind = "threshold" if by_threshold or has_ties or rows > MAX_RANKED_ROWS else "rank"
    if kind == "rank":
        candidates = ranks = _find_critical_ranks(rows, target, level)
    else:
        candidates = np.unique(finite_scores[_sample_indices(len(finite_scores), _MAX_THRESHOLDS)])[::-1]
        candidates[-1] = get_full_coverage_threshold(candidates[-1])
        ranks = np.searchsorted(-finite_scores, -candidates, side="right") * rows // len(scores)
    start = _find_best_start(fit_error_curves(LabeledScores(scores[None], correct))[0], ranks, rows, target, level)
    weights = np.zeros(len(candidates))
    for index in np.searchsorted(ranks, np.multiply(_RESERVE_STARTS, ranks[-1])):
        is_infeasible = index < start and ranks[index] < compute_min_sample_size(target, delta * _RESERVE_WEIGHT)
        weights[start if is_infeasible else index] += _RESERVE_WEIGHT
    weights[start] += 1 - weights.sum()
    return TestSequence(kind, candidates, weights)


def get_full_coverage_threshold(min_score: float) -> float:
    """The threshold that selects every row. Margins and probabilities extend to 0, below any sample's minimum."""
    return min(min_score, 0.0)


def build_threshold_sequence(candidates: ArrayLike) -> TestSequence:
    """The default weights, on thresholds whose coverage is unknown."""
    thresholds = as_array(to_scores(candidates, "candidates"))
    thresholds = np.unique(thresholds[np.isfinite(thresholds)])[::-1]
    if not len(thresholds):
        raise InvalidInputError("candidates has no finite threshold")
    weights = np.zeros(len(thresholds))
    np.add.at(weights, np.round(np.multiply(_DEFAULT_STARTS, len(thresholds) - 1)).astype(int), _DEFAULT_WEIGHTS)
    return TestSequence("threshold", thresholds, weights)


@lru_cache(maxsize=16)
def build_default_sequence(row_count: int, target: float, delta: float) -> TestSequence:
    """Every rank, since any might end a run of ties. An early start with too few rows is merged into the next."""
    weights, pending_weight = np.zeros(row_count), 0.0
    for start, weight in zip(_DEFAULT_STARTS, _DEFAULT_WEIGHTS, strict=True) if row_count else ():
        pending_weight += weight
        if 2 * start * row_count >= compute_min_sample_size(target, pending_weight * delta) or start >= _MAIN_START:
            ranks = _find_critical_ranks(row_count, target, pending_weight * delta)
            weights[ranks[np.searchsorted(ranks, start * row_count)] - 1] += pending_weight
            pending_weight = 0.0
    return TestSequence("rank", np.arange(1, row_count + 1), weights)


@lru_cache(maxsize=16)
def _find_critical_ranks(row_count: int, target: float, level: float) -> NDArray:
    """The ranks at which the critical error count increases, where the test has the most power, and the last rank."""
    critical_counts = compute_critical_error_count(np.arange(row_count), target, level)
    return np.append(np.flatnonzero(np.diff(critical_counts)) + 1, row_count)


def _sample_indices(length: int, max_count: int) -> NDArray:
    """Indices that span `range(length)`, and are denser at its start."""
    positions = np.r_[np.geomspace(1, length, max_count // 2), np.linspace(1, length, max_count // 2)]
    return np.unique(positions.round().astype(int)) - 1


def _find_best_start(curve: ErrorCurve, ranks: NDArray, row_count: int, target: float, level: float) -> int:
    start_indices = _sample_indices(len(ranks), 64)
    ranks = ranks[start_indices]
    error_counts = curve.sample_error_counts(ranks, row_count, _SIMULATION_COUNT)
    is_passed = error_counts <= compute_critical_error_count(ranks, target, level)
    final_ranks = np.zeros((_SIMULATION_COUNT, len(ranks) + 1))
    for index in reversed(range(len(ranks))):
        final_ranks[:, index] = is_passed[:, index] * np.maximum(ranks[index], final_ranks[:, index + 1])
    expected_ranks = final_ranks[:, :-1].mean(0)
    if not expected_ranks.any():
        return int(start_indices[np.searchsorted(ranks[:-1], 2 * compute_min_sample_size(target, level))])
    return int(start_indices[expected_ranks.argmax()])
