"""Token selections and index ranges, shared by the engine and the store."""

import numpy as np
from numpy.typing import NDArray

from probestore.errors import InvalidInputError


def validate_token_selection(tokens: str) -> bool:
    """True for "all" and False for "last". Any other value is an error."""
    if tokens not in ("all", "last"):
        raise InvalidInputError(f"tokens must be 'all' or 'last', not {tokens!r}")
    return tokens == "all"


def concatenate_ranges(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """The concatenation of `range(start, start + length)` for each pair."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
