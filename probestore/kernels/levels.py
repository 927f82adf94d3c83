"""Levels such as alpha and target, as the decimals that the user wrote."""

from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from probestore.errors import InvalidInputError

Ratio = tuple[int, int]  # A numerator and a denominator, in lowest terms.


def parse_levels(name: str, levels: Any) -> tuple[list[Ratio], tuple[int, ...]]:
    """A number or a list of them, each between 0 and 1, as exact ratios (0.1 is 1/10), and the shape of `levels`."""
    if type(levels) is float:
        return [_parse_level(name, str(levels))], ()
    array = np.asarray(levels, dtype=object if isinstance(levels, list | tuple) else None)
    return [_parse_level(name, str(level)) for level in array.flat], array.shape


@lru_cache(maxsize=1024)  # Parsing takes longer than searching a thousand scores.
def _parse_level(name: str, text: str) -> Ratio:
    try:
        level = Fraction(text)
    except ValueError, ZeroDivisionError:
        raise InvalidInputError(f"{name} must be a number between 0 and 1, or a list of them, not {text}") from None
    if not 0 <= level <= 1:
        raise InvalidInputError(f"{name} must be between 0 and 1, not {float(level)}")
    return level.as_integer_ratio()


class ConsistencyRule(NamedTuple):
    """A required fraction of correct rows, as a test on 64-bit integers."""

    gain: int
    loss: int
    strict: int

    @classmethod
    def from_target(cls, target: Ratio, row_count: int) -> ConsistencyRule:
        """The rule that is exact for up to `row_count` rows."""
        numerator, denominator = target
        rule = cls(denominator - numerator, denominator, 0)
        if denominator > row_count:
            # No fraction of at most `row_count` rows lies strictly between the target and its nearest such fraction.
            risk = 1 - Fraction(*target)
            nearest = risk.limit_denominator(max(row_count, 1))
            rule = cls(nearest.numerator, nearest.denominator, int(nearest > risk))
        if rule.loss * row_count >= 2**63:
            raise InvalidInputError(
                f"target {numerator / denominator} has too many digits to test exactly on {row_count} rows"
            )
        return rule

    def compute_slack(self, row_count: Any, error_count: Any) -> Any:
        """At least zero where `row_count` rows with `error_count` errors meet the target."""
        return row_count * self.gain - error_count * self.loss - self.strict
