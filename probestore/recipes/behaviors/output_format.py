"""The base of the kinds that check whether the answer follows a format."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from probestore.recipes.behaviors.base import Behavior, BehaviorLabels, LabelingInputs
from probestore.recipes.labels import Indices, Mask


class FormatBehavior(Behavior):
    is_auditable: ClassVar[bool] = True

    @abstractmethod
    def create_format_check(self) -> Callable[[str], bool]:
        """A predicate that is true of an answer in the format."""

    def get_classes(self) -> tuple[str, ...]:
        return ("followed", "failed")

    def label_rows(self, inputs: LabelingInputs, state: dict[str, Any]) -> BehaviorLabels:
        targets = self._compute_targets(inputs.read_answers())
        return BehaviorLabels(targets, targets >= 0, _sample_balanced_rows(targets))

    def label_answer(self, answer: str | None, mean_logprob: float, state: Mapping[str, Any]) -> int:
        return int(self._compute_targets([answer])[0])

    def _compute_targets(self, answers: list[str | None]) -> Indices:
        follows_format = self.create_format_check()
        return np.array([-1 if answer is None else not follows_format(answer) for answer in answers], np.int64)


def _sample_balanced_rows(targets: Indices) -> Mask:
    """A seeded random sample with equally many rows of both classes."""
    permutation = np.random.default_rng(0).permutation(len(targets))
    class_rows = [permutation[targets[permutation] == class_index] for class_index in (0, 1)]
    is_sampled = np.zeros(len(targets), bool)
    for row_indices in class_rows:
        is_sampled[row_indices[: min(map(len, class_rows))]] = True
    return is_sampled
