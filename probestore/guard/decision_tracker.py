"""Tracks the guard's decisions on one batch of requests, across its exit points."""

import random
from dataclasses import replace

import numpy as np
import torch

from probestore.calibration.drift import DriftMonitor
from probestore.engine import Completion, EarlyExitHook
from probestore.guard.artifact import GuardArtifact
from probestore.guard.auditing import record_audit
from probestore.guard.outcomes import Decision, Result
from probestore.recipes.labeler import label_completion


class BatchDecisionTracker:
    """`audit_rate` is the probability that a request which would exit is completed instead, for comparison."""

    def __init__(self, artifact: GuardArtifact, monitor: DriftMonitor, audit_rate: float = 0.0) -> None:
        self._artifact, self._monitor, self._audit_rate = artifact, monitor, audit_rate
        self._heads = {head.decode_step: head for head in artifact.exit_heads}
        self.exit_layers = {decode_step: head.layer for decode_step, head in self._heads.items()}
        self.decisions: dict[int, Decision] = {}
        self._decision_steps: dict[int, int] = {}
        self._audited_rows: set[int] = set()

    def create_hook(self) -> EarlyExitHook:
        return EarlyExitHook(self.exit_layers, self.evaluate_exit)

    def decide_states(self, decode_step: int, states: torch.Tensor) -> list[Decision]:
        head = self._heads[decode_step]
        classes, scores = head.predict_states(states)
        # Drift never disables an alarm: that would let through the requests that it exists to stop.
        is_disabled = self._monitor.drifted and not self._artifact.recipe.action.is_alarm
        exits = (self._artifact.certificate.acts_on(scores) & (not is_disabled)).tolist()
        if head.positive_class is not None:
            classes = np.where(exits, head.positive_class, classes)
        labels = [self._artifact.classes[index] for index in classes]
        return [Decision(*fields) for fields in zip(exits, labels, scores.tolist(), strict=True)]

    def evaluate_exit(self, decode_step: int, rows: list[int], states: torch.Tensor) -> list[bool]:
        """Whether each of `rows` exits, now that it has generated `decode_step` tokens."""
        for row, decision in zip(rows, self.decide_states(decode_step, states), strict=True):
            if row not in self._audited_rows:
                if decision.exited and self._audit_rate and random.SystemRandom().random() < self._audit_rate:
                    self._audited_rows.add(row)
                    decision = replace(decision, exited=False)
                self.decisions[row], self._decision_steps[row] = decision, decode_step
        return [self.decisions[row].exited for row in rows]

    def finish_row(self, row: int, completion: Completion | None) -> Result:
        """Call it once for each row, in order: it records the row's audit."""
        recipe, decision = self._artifact.recipe, self.decisions[row]
        if decision.exited or completion is None:
            text = recipe.action.format_response(decision.label)
            return Result(text, True, decision.label, decision.score, self._decision_steps[row])
        label = label_completion(
            recipe, self._artifact.label_state, completion.text, completion.mean_logprob, completion.starts_in_reasoning
        )
        if row in self._audited_rows:
            record_audit(self._artifact, self._monitor, label == decision.label)
        return Result(completion.text, False, label, decision.score, len(completion.ids))
