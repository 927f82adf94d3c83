"""One certificate for two units: a random request, and a random new prompt. See docs/guarantee.md.

Every function takes a uniform sample of requests. `is_representative` marks one row of each held-out prompt among them.
"""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from probestore.calibration.binomial import compute_delta, compute_p_value
from probestore.calibration.certificate import Certificate
from probestore.calibration.labeled_scores import LabeledScores
from probestore.calibration.multi_exit import ExitScores, apply_lowest_threshold, plan_exit_thresholds
from probestore.calibration.sample_size import estimate_additional_rows
from probestore.calibration.sequences import TestSequence, plan_candidates
from probestore.calibration.thresholds import calibrate_recall

_HOLDOUT_FRACTION = 0.2


def calibrate_jointly(
    requests: ExitScores,
    is_representative: NDArray[np.bool_],
    target: float,
    confidence: float,
    sequence: TestSequence | None = None,
) -> Certificate:
    """Test one sequence of thresholds, each with the larger of its two p-values. The counts are over prompts.

    `sequence` must list thresholds, and must not depend on these rows. Without it, a holdout of the rows builds one.
    """
    prompt_count = int(is_representative.sum())
    if sequence is None:
        is_holdout = np.random.default_rng(0).random(len(is_representative)) < _HOLDOUT_FRACTION
        holdout = requests.take_rows(is_holdout & is_representative)
        requests, is_representative = requests.take_rows(~is_holdout), is_representative[~is_holdout]
        sequence = _plan_thresholds(holdout, int(is_representative.sum()), target, confidence)
    if sequence.kind != "threshold":
        raise ValueError(
            f"sequence.kind must be 'threshold', not {sequence.kind!r}: a rank is another threshold in each sample"
        )
    samples = requests.take_rows(is_representative), requests
    counts = np.array([sample.count_exits_and_errors(sequence.candidates) for sample in samples])
    is_passed = sequence.run_tests(
        compute_p_value(counts[:, 1], counts[:, 0], target).max(0), compute_delta(confidence)
    )
    certificate = Certificate(math.inf, "consistency", "certified", target, confidence, prompt_count, 0, 0)
    if is_passed.any():
        return apply_lowest_threshold(certificate, sequence.candidates[is_passed], counts[0][:, is_passed])
    (prompt_estimate,), (request_estimate,) = (
        estimate_additional_rows(LabeledScores.from_column(sample.scores[0], sample.correct[0]), target, confidence)
        for sample in samples
    )
    return replace(certificate, more_rows=None if request_estimate is None else prompt_estimate)


def calibrate_recall_jointly(
    scores: NDArray, positive: NDArray[np.bool_], is_representative: NDArray[np.bool_], target: float, confidence: float
) -> Certificate:
    """The lower of the two units' thresholds, if both exist. The counts are over prompts."""
    prompt_scores, prompt_positive = scores[is_representative], positive[is_representative]
    certificate = calibrate_recall(prompt_scores, prompt_positive, target, confidence)
    request_certificate = calibrate_recall(scores, positive, target, confidence)
    if not (certificate.can_act and request_certificate.can_act):
        return replace(certificate, threshold=math.inf, errors=certificate.counted)
    certificate = replace(certificate, threshold=min(certificate.threshold, request_certificate.threshold))
    return replace(certificate, errors=int((~certificate.acts_on(prompt_scores[prompt_positive])).sum()))


def _plan_thresholds(holdout: ExitScores, prompt_count: int, target: float, confidence: float) -> TestSequence:
    if len(holdout.scores) > 1:
        return plan_exit_thresholds(holdout, prompt_count, target, confidence)
    return plan_candidates(holdout.scores[0], holdout.correct[0], prompt_count, target, confidence, by_threshold=True)
