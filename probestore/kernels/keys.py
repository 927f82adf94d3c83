"""Scores as integers of the same order, with -0 equal to +0. csrc/search/keys.h makes the same keys."""

import numpy as np


def encode_keys(scores: np.ndarray) -> np.ndarray:
    """int32 keys for float32 scores, int64 for float64."""
    bits = scores.view(f"i{scores.itemsize}")
    magnitude = bits & np.iinfo(bits.dtype).max
    return np.where(bits < 0, -magnitude, magnitude)


def decode_keys(keys: np.ndarray) -> np.ndarray:
    """The scores that have these keys, as float64."""
    return np.copysign(np.abs(keys).view(f"f{keys.itemsize}"), keys, dtype=np.float64)


def encode_thresholds(thresholds: np.ndarray, itemsize: int) -> np.ndarray:
    """The key of the lowest score of this width that reaches each float64 threshold."""
    with np.errstate(over="ignore"):
        nearest = thresholds.astype(f"f{itemsize}")
    return encode_keys(nearest) + (nearest < thresholds)


def get_key_range(itemsize: int) -> np.ndarray:
    """The key of -inf, and the key that NaNs have, just past that of +inf."""
    return encode_keys(np.array([-np.inf, np.inf], f"f{itemsize}")) + np.array([False, True])
