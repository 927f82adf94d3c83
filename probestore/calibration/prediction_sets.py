"""Split conformal prediction sets: the paper's Eq. 1."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from probestore import kernels
from probestore.errors import InvalidInputError
from probestore.kernels.arrays import as_array
from probestore.probes.validation import validate_fractions


def prediction_sets(
    calibration_probabilities: ArrayLike, calibration_labels: ArrayLike, probabilities: ArrayLike, alpha: float = 0.1
) -> NDArray[np.bool_]:
    """Build sets that contain the true class with probability 1 - `alpha`.

    The guarantee is marginal over rows and calibration samples. It holds neither for one class nor for the rows whose
    set has a single class.

    Args:
        calibration_probabilities: [calibration rows, classes].
        calibration_labels: Each calibration row's column index. -1 is an outcome with no column, and is a miss.
        probabilities: [rows, classes], for the rows that need sets.
        alpha: The miscoverage rate.

    Returns:
        Boolean [rows, classes].

    Raises:
        InvalidInputError: A probability, label or `alpha` is out of range, or the shapes differ.

    Example:
        sets = prediction_sets(probe.probabilities(x_calibration), labels, probe.probabilities(x_test), alpha=0.1)
    """
    validate_fractions(alpha=alpha)
    calibration_values = _to_probabilities(calibration_probabilities, "calibration_probabilities")
    test_values, labels = _to_probabilities(probabilities, "probabilities"), as_array(calibration_labels)
    class_count = calibration_values.shape[1]
    if test_values.shape[1] != class_count:
        raise InvalidInputError(
            f"probabilities has {test_values.shape[1]} classes, and calibration_probabilities has {class_count}"
        )
    if labels.shape != (len(calibration_values),) or not np.isin(labels, np.arange(-1, class_count)).all():
        raise InvalidInputError(
            f"calibration_labels must be {len(calibration_values)} column indices from -1 to {class_count - 1}"
        )
    # -p ranks rows as 1 - p does, without rounding small probabilities together.
    scores = np.where(
        labels < 0, np.inf, -calibration_values[np.arange(len(calibration_values)), labels.astype(np.int64)]
    )
    return -test_values <= float(kernels.conformal_quantile(scores, alpha))


def _to_probabilities(values: ArrayLike, name: str) -> NDArray[np.float64]:
    array = as_array(values)
    if array.ndim != 2 or array.dtype.kind not in "iuf" or not ((array >= 0) & (array <= 1)).all():
        raise InvalidInputError(f"{name} must be [rows, classes], with every value from 0 to 1")
    return array.astype(np.float64, copy=False)
