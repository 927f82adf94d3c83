"""Fits many L2 logistic regressions on one layer in a batch."""

import logging
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from probestore.errors import InvalidInputError
from probestore.kernels.arrays import as_array
from probestore.kernels.lbfgs import LbfgsBatch
from probestore.probes.feature_statistics import compute_feature_statistics
from probestore.probes.linear import LinearProbe, get_logit_count, to_features

log = logging.getLogger("probestore")


@torch.no_grad()
def fit_probes(
    x: torch.Tensor | ArrayLike,
    y: ArrayLike,
    C: float | Sequence[float] = 1.0,
    masks: Sequence[ArrayLike] | None = None,
    balanced: bool = False,
) -> list[LinearProbe]:
    """Fit scikit-learn's `StandardScaler` and `LogisticRegression(alpha=1/C)`, on the device that holds `x`.

    Args:
        x: Activations, [rows, width].
        y: Each row's label. Rows outside every mask need none.
        C: One or more inverse regularisation strengths.
        masks: Boolean [rows] arrays, each a training set. Rows outside every mask are never read.
        balanced: Give all classes the same total weight.

    Returns:
        One probe for each (mask, C), mask-major. It has the classes that occur in its mask.

    Raises:
        InvalidInputError: A shape or `C` is invalid, or a mask has a value that is not finite, an unlabelled row
            or fewer than two classes.

    Example:
        strong, weak = fit_probes(store.last(layer=20), labels, C=[0.001, 0.1], masks=[is_train])
    """
    features = _to_feature_tensor(x)
    labels, c_values, row_masks = _to_labels(y, len(features)), _to_c_values(C), _to_masks(masks, len(features))
    mask_indices_by_classes: dict[tuple[Any, ...], list[int]] = {}
    for index, mask in enumerate(row_masks):
        classes = _find_classes(labels[mask], "y" if masks is None else f"mask {index}")
        mask_indices_by_classes.setdefault(classes, []).append(index)
    probes_by_mask: dict[int, list[LinearProbe]] = {}
    # Autocast would lower the precision of the solver's products.
    with torch.autocast(features.device.type, enabled=False):
        for classes, mask_indices in mask_indices_by_classes.items():
            batch_probes = _fit_batch(features, labels, classes, row_masks[mask_indices], c_values, balanced)
            probes_by_mask.update(zip(mask_indices, batch_probes, strict=True))
    return [probe for index in range(len(row_masks)) for probe in probes_by_mask[index]]


def _fit_batch(
    x: torch.Tensor, labels: NDArray, classes: tuple[Any, ...], masks: NDArray, c_values: NDArray, balanced: bool
) -> list[list[LinearProbe]]:
    is_used, class_indices = masks.any(0), np.zeros(len(labels), np.int64)
    class_indices[is_used] = np.unique(labels[is_used], return_inverse=True)[1]
    row_weights = masks.astype(np.float32)
    if balanced:
        for weights, mask in zip(row_weights, masks, strict=True):
            weights *= mask.sum() / len(classes) / np.bincount(class_indices[mask])[class_indices]
    statistics = compute_feature_statistics(x, torch.from_numpy(masks).to(x.device))
    sorted_c_values, c_indices = np.unique(c_values, return_inverse=True)
    solvers = LbfgsBatch(x, class_indices, get_logit_count(len(classes)), row_weights, sorted_c_values, statistics)
    if solvers.solve():
        log.warning("some probes did not converge, with C up to %g: a smaller C converges sooner", c_values.max())
    solutions = zip(solvers.solved_probes, solvers.solved_bias, strict=True)
    return [[LinearProbe(weights[index], bias[index], classes) for index in c_indices] for weights, bias in solutions]


def _to_feature_tensor(x: torch.Tensor | ArrayLike) -> torch.Tensor:
    if not isinstance(x, torch.Tensor):
        array = np.asarray(x)
        if array.dtype.kind not in "biuf":
            raise InvalidInputError(f"x must hold numbers, not {array.dtype}")
        # A read-only mapped file must not be copied. It is never written, so torch's warning does not apply.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            x = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C"]))
    if x.ndim != 2 or 0 in x.shape:
        raise InvalidInputError(f"x must be [rows, width] and not empty, not {list(x.shape)}")
    return to_features(x)


def _to_labels(y: ArrayLike, row_count: int) -> NDArray:
    labels = as_array(y)
    if labels.shape != (row_count,):
        raise InvalidInputError(
            f"y must have one label for each of the {row_count} rows, not shape {list(labels.shape)}"
        )
    return labels


def _to_c_values(C: float | Sequence[float]) -> NDArray:
    c_values = np.asarray(C, dtype=np.float64).ravel()
    if not len(c_values) or not ((c_values >= 1e-12) & (c_values <= 1e12)).all():
        raise InvalidInputError(f"C must be one or more numbers from 1e-12 to 1e12, not {C!r}")
    return c_values


def _to_masks(masks: Sequence[ArrayLike] | None, row_count: int) -> NDArray:
    if masks is None:
        return np.ones((1, row_count), dtype=bool)
    if not (arrays := [as_array(mask) for mask in masks]):
        raise InvalidInputError("masks must be None or one or more boolean arrays, not empty")
    for index, mask in enumerate(arrays):
        if mask.dtype != bool or mask.shape != (row_count,):
            raise InvalidInputError(
                f"masks[{index}] must be boolean of shape [{row_count}], not {mask.dtype} of shape {list(mask.shape)}"
            )
    return np.stack(arrays)


def _find_classes(labels: NDArray, source_name: str) -> tuple[Any, ...]:
    classes = set(labels.tolist())
    if any(label is None or label != label for label in classes):
        raise InvalidInputError(f"{source_name} has rows with no label: exclude them with masks")
    if len(classes) < 2:
        raise InvalidInputError(
            f"a probe needs rows of two classes or more, and {source_name} has only {sorted(classes)}"
        )
    try:
        return tuple(sorted(classes))
    except TypeError:
        type_names = sorted({type(label).__name__ for label in classes})
        raise InvalidInputError(f"{source_name} mixes labels of different types: {', '.join(type_names)}") from None
