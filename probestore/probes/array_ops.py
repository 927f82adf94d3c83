"""Operations that take an array or a tensor, and compute on its device. Importing this does not import torch."""

import sys
from typing import Any

import numpy as np

from probestore.kernels.arrays import is_tensor


def get_array_module(values: Any) -> Any:
    """torch or numpy, for the functions that have the same positional arguments in both."""
    return sys.modules["torch"] if is_tensor(values) else np


def sort_by_flag(scores: Any, flags: Any) -> tuple[Any, Any]:
    """The scores of the flagged rows and those of the other rows, each in ascending order."""
    first, second = (
        part.sort().values if is_tensor(part) else np.sort(part) for part in (scores[flags], scores[~flags])
    )
    return first, second
