"""What a guard returns for each request, and the JSON line that `probestore generate` prints for it."""

import json
import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Decision:
    """`label` is the probe's prediction, which is certified only where `exited`. `score` is a logit margin.

    An alarm gives its positive class only where `exited`, and the likeliest other class elsewhere.
    """

    exited: bool
    label: str
    score: float


@dataclass(frozen=True)
class Result:
    """Where `exited`, the action's text and the probe's label. Otherwise the model's text and the label parsed from it.

    `label` is None if the text has none, or if the behaviour cannot be determined from the text alone.
    """

    text: str
    exited: bool
    label: str | None
    score: float
    tokens_generated: int


def encode_result(result: Result) -> str:
    """One line of strict JSON, in which a score that is not finite is null."""
    return json.dumps(
        {
            "text": result.text,
            "exited": result.exited,
            "label": result.label,
            "score": result.score if math.isfinite(result.score) else None,
            "tokens_generated": result.tokens_generated,
        }
    )
