"""`kind = "perplexity"`: a completion is "unsure" if its perplexity is above `quantile` of the training rows'."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from probestore.errors import InvalidInputError
from probestore.recipes.behaviors.base import Behavior, BehaviorLabels, LabelingInputs
from probestore.recipes.labels import Indices


class PerplexityBehavior(Behavior):
    source: ClassVar = "logprob"
    is_auditable: ClassVar[bool] = True

    kind: Literal["perplexity"]
    quantile: Annotated[float, Field(gt=0, lt=1)] = 0.5

    def get_classes(self) -> tuple[str, ...]:
        return ("confident", "unsure")

    def label_rows(self, inputs: LabelingInputs, state: dict[str, Any]) -> BehaviorLabels:
        logprobs = inputs.read_logprobs()
        if inputs.train_mask is not None:
            state["cutoffs"] = self._fit_cutoffs(logprobs[inputs.train_mask])
        lower_cutoff, _, upper_cutoff = state["cutoffs"]
        is_in_tail = (-logprobs <= lower_cutoff) | (-logprobs >= upper_cutoff)
        return BehaviorLabels(_compute_targets(logprobs, state), is_in_tail, is_in_tail.copy())

    def label_answer(self, answer: str | None, mean_logprob: float, state: Mapping[str, Any]) -> int:
        return int(_compute_targets(np.array([mean_logprob], np.float64), state)[0])

    def _fit_cutoffs(self, logprobs: NDArray[np.float64]) -> list[float]:
        """Log-perplexities: the median of the first class, the class boundary, and the median of the second class."""
        finite_logprobs = logprobs[np.isfinite(logprobs)]
        if len(np.unique(finite_logprobs)) < 2:
            raise InvalidInputError("a perplexity cut-off needs training rows of at least two different perplexities")
        return np.quantile(-finite_logprobs, [self.quantile / 2, self.quantile, (1 + self.quantile) / 2]).tolist()


def _compute_targets(logprobs: NDArray[np.float64], state: Mapping[str, Any]) -> Indices:
    return np.where(np.isnan(logprobs), -1, -logprobs > state["cutoffs"][1]).astype(np.int64)
