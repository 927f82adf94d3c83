"""The guarantee that a guard is calibrated for, and the selection and calibration rules that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from probestore.calibration.certificate import Certificate, Rule, validate_calibration_settings
from probestore.calibration.joint import calibrate_jointly, calibrate_recall_jointly
from probestore.calibration.merit import estimate_coverage, estimate_specificity
from probestore.calibration.multi_exit import ExitScores, calibrate_exits
from probestore.calibration.sequences import TestSequence, plan_candidates
from probestore.calibration.thresholds import calibrate_columns, calibrate_recall_columns
from probestore.kernels.arrays import as_array
from probestore.probes.array_ops import get_array_module
from probestore.recipes.labels import Labels
from probestore.training.splits import HeldOutRows, IndexArray, Mask

type Scores = NDArray[np.floating] | torch.Tensor  # a tensor only on a GPU


@dataclass(frozen=True)
class GuaranteeSpec:
    """With `recall`, `target` is the fraction of failures that an alarm detects. Otherwise it is the consistency."""

    target: float = 0.9
    confidence: float = 0.9
    rule: Rule = "certified"
    recall: bool = False

    def __post_init__(self) -> None:
        validate_calibration_settings(self.target, self.confidence, self.rule)

    def compute_outcomes(self, labels: Labels, rows: IndexArray, predicted: IndexArray) -> Mask:
        """Whether each class in `predicted` [..., rows] is correct or, with `recall`, whether its row is a failure.

        An unparsed completion counts against either guarantee.
        """
        if self.recall and labels.alarm is not None:
            return np.broadcast_to(labels.alarm.is_failure[rows] | (labels.targets[rows] < 0), predicted.shape)
        return labels.targets[rows] == predicted

    def select_candidate(self, scores: Scores, outcomes: Mask, calibration_row_count: int) -> tuple[int, float]:
        """The best candidate's index and merit. The held-out `scores` and `outcomes` are [candidates, rows]."""
        estimate_merits = estimate_specificity if self.recall else estimate_coverage
        merits = estimate_merits(scores, outcomes, calibration_row_count, self.target, self.confidence)
        return int(merits.argmax()), float(merits.max())

    def plan_tests(
        self, scores: Scores, outcomes: Mask, calibration: HeldOutRows, alpha_weight: float = 1.0
    ) -> TestSequence | None:
        """One exit's test sequence, from held-out rows, for `alpha_weight` of the significance level."""
        if self.rule != "certified" or self.recall:
            return None
        confidence, row_count = round(1 - alpha_weight * (1 - self.confidence), 15), len(calibration.representatives)
        sequence = plan_candidates(
            scores, outcomes, row_count, self.target, confidence, by_threshold=calibration.has_repeats
        )
        return sequence.scale_alpha(alpha_weight)

    def certify(self, exit_scores: ExitScores, sequence: TestSequence | None, is_representative: Mask) -> Certificate:
        """Certify one guard for requests and for new prompts. The empirical rule reads one row of each prompt."""
        scores, outcomes = exit_scores.scores, exit_scores.correct
        if self._needs_joint_test(is_representative):
            if self.recall:
                return calibrate_recall_jointly(scores[0], outcomes[0], is_representative, self.target, self.confidence)
            return calibrate_jointly(exit_scores, is_representative, self.target, self.confidence, sequence)
        if len(scores) > 1:
            prompt_scores = exit_scores.take_rows(is_representative)
            return calibrate_exits(prompt_scores, self.target, self.confidence, self.rule, sequence)
        return self.certify_columns([scores[0]], [outcomes[0]], [sequence], [is_representative])[0]

    def certify_columns(
        self,
        scores: Sequence[Any],
        outcomes: Sequence[Mask],
        sequences: Sequence[TestSequence | None],
        representative_masks: Sequence[Mask],
    ) -> list[Certificate]:
        """`certify` for several guards of one exit each, with equal counts of representatives.

        They are searched together on the device of `scores`, except that the joint test of repeats runs on the host.
        """
        columns = list(zip(scores, outcomes, sequences, representative_masks, strict=True))
        if any(map(self._needs_joint_test, representative_masks)):
            return [
                self.certify(ExitScores(as_array(column)[None], flags[None]), sequence, mask)
                for column, flags, sequence, mask in columns
            ]
        score_matrix = get_array_module(scores[0]).stack([column[mask] for column, _, _, mask in columns])
        outcome_matrix = np.stack([flags[mask] for _, flags, _, mask in columns])
        if self.recall:
            return calibrate_recall_columns(score_matrix, outcome_matrix, self.target, self.confidence, self.rule)
        planned_sequences = [sequence for sequence in sequences if sequence is not None] or None
        return calibrate_columns(
            score_matrix, outcome_matrix, self.target, self.confidence, self.rule, planned_sequences
        )

    def _needs_joint_test(self, is_representative: Mask) -> bool:
        return self.rule == "certified" and not is_representative.all()
