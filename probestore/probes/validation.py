"""Validates scores, flags and fractions, and converts them to the types that the kernels take."""

from typing import Any

import numpy as np

from probestore.errors import InvalidInputError
from probestore.kernels.arrays import as_array, is_on_gpu, is_tensor, to_device_of, to_numpy
from probestore.kernels.passes import as_scores


def validate_fractions(**values: float) -> None:
    for name, value in values.items():
        if not isinstance(value, float | np.floating) or not 0 < value < 1:
            raise InvalidInputError(f"{name} must be above 0 and below 1, not {value!r}")


def to_scores(values: Any, name: str = "scores", axes: tuple[str, ...] = ("rows",)) -> Any:
    """float32 or float64 with these `axes`: a CUDA tensor on its device, and anything else as an array.

    +inf becomes the largest finite value, since a threshold of inf selects no row.
    """
    if not is_on_gpu(values):
        values = to_numpy(name, values.cpu() if is_tensor(values) else values)
    scores = as_scores(values)
    if scores.ndim != len(axes):
        raise InvalidInputError(f"{name} must have shape [{', '.join(axes)}], not {list(scores.shape)}")
    max_score = -np.inf if 0 in scores.shape else float(scores.max())
    if np.isnan(max_score):
        indices = np.argwhere(as_array(scores != scores))[0]
        raise InvalidInputError(f"{name} has NaN at index {', '.join(map(str, indices))}")
    return scores.clip(max=float(np.finfo(f"f{scores.itemsize}").max)) if max_score == np.inf else scores


def to_flags(values: Any, name: str, shape: tuple[int, ...], reference: Any = None) -> Any:
    """Booleans of `shape` or of its last axis, on the device of `reference`. Without one they are an array."""
    flags = values if is_on_gpu(values) and is_on_gpu(reference) else as_array(values)
    if tuple(flags.shape) not in (shape, shape[-1:]):
        alternative = f", or shape {list(shape)}" if len(shape) > 1 else ""
        raise InvalidInputError(
            f"{name} must have one value for each of the {shape[-1]} rows{alternative}, not shape {list(flags.shape)}"
        )
    if not str(flags.dtype).endswith("bool"):
        if len(invalid_values := flags[(flags != 0) & (flags != 1)]):
            raise InvalidInputError(
                f"{name} must hold only true and false, or 1 and 0, not {invalid_values[:1].tolist()[0]!r}"
            )
        flags = flags == 1
    return to_device_of(reference, name, flags, "bool")


def to_outcomes(
    scores: Any, flags: Any, flags_name: str = "correct", axes: tuple[str, ...] = ("rows",)
) -> tuple[Any, Any]:
    """Validated scores, and their flags on the same device."""
    scores = to_scores(scores, axes=axes)
    return scores, to_flags(flags, flags_name, tuple(scores.shape), scores)
