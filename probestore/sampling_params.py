"""How one request generates its completion."""

import math
import re
from dataclasses import dataclass
from numbers import Integral, Real

from probestore.errors import InvalidInputError


@dataclass(frozen=True)
class SamplingParams:
    """A `temperature` of 0 is greedy. The penalty, temperature, top-k, top-p and min-p apply in that order.

    `stop` is a regular expression. It is searched for in the text so far, outside reasoning blocks.
    """

    max_new_tokens: int = 0
    stop: str | None = None
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        for name, number_type, expected, is_valid in (
            ("max_new_tokens", Integral, "an integer of 0 or more", lambda value: value >= 0),
            ("temperature", Real, "a finite number of 0 or more", lambda value: 0 <= value < math.inf),
            ("top_k", Integral, "an integer of 0 or more", lambda value: value >= 0),
            ("top_p", Real, "above 0 and at most 1", lambda value: 0 < value <= 1),
            ("min_p", Real, "from 0 to 1", lambda value: 0 <= value <= 1),
            ("repetition_penalty", Real, "a finite number above 0", lambda value: 0 < value < math.inf),
        ):
            if not isinstance(value := getattr(self, name), number_type) or not is_valid(value):
                raise InvalidInputError(f"{name} must be {expected}, not {value!r}")
        try:
            re.compile(self.stop or "")
        except re.error as error:
            raise InvalidInputError(f"stop={self.stop!r} is not a regular expression: {error}") from None


PREFILL_ONLY = SamplingParams()
