"""The results of labelling. Every array has one entry for each row."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
Indices = NDArray[np.int64]


@dataclass(frozen=True)
class DetectionLabels:
    """Ground truth for an alarm on one class. A row with no label is in none of the masks."""

    positive_class: int  # the class that is acted on
    is_correct: Mask  # an alarm on the row is correct: the numerator of precision
    is_failure: Mask  # the row fails without an alarm: the denominator of recall
    is_benign: Mask  # acting on the row is a false positive


@dataclass(frozen=True)
class Labels:
    classes: tuple[str, ...]
    targets: Indices  # what the probe is to predict; -1 where the completion could not be parsed
    gold: Indices | None  # the correct answer, or -1; None if the rows have none
    trainable: Mask  # may be used to fit a probe, if it is also in the training split
    balance: bool  # whether fitting should give each class equal weight
    filtered_protocol_mask: Mask  # kept by the paper's filtered protocol, which is not a sample of traffic
    alarm: DetectionLabels | None
    label_encoder_state: dict[str, Any]  # JSON: the classes and cut-offs fitted on the training rows

    @staticmethod
    def from_column(classes: tuple[str, ...], targets: Indices) -> Labels:
        """Labels that come with no recipe."""
        return Labels(classes, targets, None, targets >= 0, False, targets >= 0, None, {})
