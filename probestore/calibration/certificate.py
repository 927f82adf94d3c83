"""A threshold and its statistical guarantee."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from probestore.errors import InvalidInputError
from probestore.kernels.arrays import as_array, is_on_gpu
from probestore.probes.validation import validate_fractions

Rule = Literal["certified", "empirical"]


@dataclass(frozen=True)
class Certificate:
    """Under the certified rule, `metric` is at least `target` with probability `confidence`.

    The empirical rule guarantees nothing.

    Attributes:
        threshold: The guard acts where `score >= threshold`. With inf it never acts.
        rows: The number of calibration rows, after one of each group is kept.
        counted: The metric's denominator: the selected rows or, for recall, the positive rows.
        errors: The incorrect rows among those or, for recall, the missed ones.
        more_rows: If nothing is certified, an estimate of the additional calibration rows that would suffice.
            None if no number is likely to.

    Example:
        certificate = calibrate(scores, correct, target=0.9)
        is_selected = certificate.acts_on(new_scores)
    """

    threshold: float
    metric: Literal["consistency", "recall"]
    rule: Rule
    target: float
    confidence: float
    rows: int
    counted: int
    errors: int
    more_rows: int | None = None

    def __post_init__(self) -> None:
        validate_calibration_settings(self.target, self.confidence, self.rule)
        if not self.threshold > -math.inf:
            raise InvalidInputError(f"threshold must be a finite number or inf, not {self.threshold}")

    @property
    def can_act(self) -> bool:
        """Whether the threshold is finite."""
        return self.threshold < math.inf

    def acts_on(self, scores: ArrayLike) -> NDArray[np.bool_]:
        """A boolean array of the scores that reach the threshold. NaN never does. CUDA scores stay on their device."""
        values: Any = scores
        if is_on_gpu(values):  # float64, because torch would round the threshold to the dtype of the scores.
            return as_array(values.double() >= self.threshold) & self.can_act
        return (as_array(values) >= np.float64(self.threshold)) & self.can_act

    def to_dict(self) -> dict[str, Any]:
        """The fields as strict JSON, in which an infinite threshold is None."""
        return {
            "threshold": self.threshold if self.can_act else None,
            "metric": self.metric,
            "rule": self.rule,
            "target": self.target,
            "confidence": self.confidence,
            "rows": self.rows,
            "counted": self.counted,
            "errors": self.errors,
            "more_rows": self.more_rows,
        }

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Certificate:
        """The inverse of `to_dict`. Raises InvalidInputError if a key is missing or a value is invalid."""
        try:
            return cls(
                threshold=math.inf if saved["threshold"] is None else saved["threshold"],
                metric=saved["metric"],
                rule=saved["rule"],
                target=saved["target"],
                confidence=saved["confidence"],
                rows=saved["rows"],
                counted=saved["counted"],
                errors=saved["errors"],
                more_rows=saved.get("more_rows"),
            )
        except (KeyError, TypeError) as error:
            raise InvalidInputError(f"this is not a saved certificate: {type(error).__name__}: {error}") from None


def validate_calibration_settings(target: float, confidence: float, rule: str) -> None:
    validate_fractions(target=target, confidence=confidence)
    if rule not in ("certified", "empirical"):
        raise InvalidInputError(f"rule must be 'certified' or 'empirical', not {rule!r}")
