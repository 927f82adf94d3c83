"""A fitted linear probe."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import softmax

from probestore import kernels
from probestore.errors import InvalidInputError
from probestore.kernels.arrays import as_array, is_on_gpu, to_device_of
from probestore.probes.array_ops import get_array_module

FeatureMatrix = torch.Tensor | NDArray


@dataclass(frozen=True, eq=False)
class LinearProbe:
    """Logits are `x @ weights.T + bias` on raw activations. Two classes have one logit, for the second of them.

    Methods take `x` [rows, width] as an array or a tensor, compute on its device, and return arrays. With
    `on_device=True`, the results for a CUDA tensor stay on its device. A row's result never depends on its batch.

    Args:
        weights: [logits, width]. The probe keeps a read-only float32 copy.
        bias: [logits]. It is copied likewise.
        classes: Two or more distinct labels.

    Raises:
        InvalidInputError: The shapes do not match `classes`, or a value is not finite.

    Example:
        probe = LinearProbe([[1.0, -1.0]], [0.0], ("no", "yes"))
        class_indices, margins = probe.decide(np.array([[3.0, 1.0]]))
    """

    weights: NDArray[np.float32]
    bias: NDArray[np.float32]
    classes: tuple[Any, ...]

    def __post_init__(self) -> None:
        weights, bias = (np.array(as_array(part), dtype=np.float32, order="C") for part in (self.weights, self.bias))
        classes = tuple(label.item() if isinstance(label, np.generic) else label for label in self.classes)
        logit_count = get_logit_count(len(classes))
        if len(set(classes)) != len(classes) or len(classes) < 2:
            raise InvalidInputError(f"classes must be two or more distinct labels, not {list(classes)}")
        if weights.ndim != 2 or len(weights) != logit_count or bias.shape != (logit_count,):
            raise InvalidInputError(
                f"{len(classes)} classes need weights [{logit_count}, width] and bias [{logit_count}], "
                f"not {list(weights.shape)} and {list(bias.shape)}"
            )
        for name, values in (("weights", weights), ("bias", bias)):
            if not np.isfinite(values).all():
                raise InvalidInputError(f"{name} must be finite, not {values[~np.isfinite(values)][0]}")
        weights.flags.writeable = bias.flags.writeable = False
        vars(self).update(weights=weights, bias=bias, classes=classes)

    def __reduce__(self) -> tuple[Any, ...]:
        return LinearProbe, (self.weights, self.bias, self.classes)

    def decide(self, x: FeatureMatrix, *, on_device: bool = False) -> tuple[Any, Any]:
        """Each row's predicted index into `classes` (int64), and that logit's margin over the next (float32)."""
        class_indices, margins = kernels.classify(*self._get_kernel_arguments(x))
        return _to_output(class_indices, on_device), _to_output(margins, on_device)

    def logits(self, x: FeatureMatrix, *, on_device: bool = False) -> Any:
        """float32 [rows, classes]. The first of two classes has logit 0."""
        logits = _to_output(kernels.score(*self._get_kernel_arguments(x), batch_invariant=True), on_device)
        array_module = get_array_module(logits)
        return array_module.hstack([array_module.zeros_like(logits), logits]) if len(self.classes) == 2 else logits

    def margin_for(self, x: FeatureMatrix, class_index: int, *, on_device: bool = False) -> Any:
        """float32 [rows]: the logit of `classes[class_index]` minus the largest other logit.

        Raises:
            InvalidInputError: `class_index` is out of range.
        """
        if not 0 <= class_index < len(self.classes):
            raise InvalidInputError(f"class_index must be from 0 to {len(self.classes) - 1}, not {class_index}")
        return _to_output(compute_class_margin(self.logits(x, on_device=True), class_index), on_device)

    def probabilities(self, x: FeatureMatrix, *, on_device: bool = False) -> Any:
        """float64 [rows, classes]. They saturate at 1, so rank rows by their margins instead."""
        logits = self.logits(x, on_device=on_device)
        return logits.double().softmax(1) if is_on_gpu(logits) else softmax(logits.astype(np.float64), axis=1)

    @cached_property
    def _parameters_by_device(self) -> dict[torch.device, tuple[Any, Any]]:
        return {}

    def _get_kernel_arguments(self, x: FeatureMatrix) -> tuple[Any, Any, Any]:
        """The features, weights and bias. The parameters are uploaded once to each GPU."""
        features = to_features(x)
        if not is_on_gpu(features):
            return features, self.weights, self.bias
        if features.device not in self._parameters_by_device:
            self._parameters_by_device[features.device] = (
                to_device_of(features, "weights", self.weights, "float32"),
                to_device_of(features, "bias", self.bias, "float32"),
            )
        return features, *self._parameters_by_device[features.device]


def get_logit_count(class_count: int) -> int:
    return 1 if class_count == 2 else class_count


def compute_class_margin(logits: Any, class_index: int) -> Any:
    """Column `class_index` of `logits` [rows, classes] minus the largest other column, on the device of `logits`."""
    array_module = get_array_module(logits)
    other_logits = array_module.hstack([logits[:, :class_index], logits[:, class_index + 1 :]])
    return logits[:, class_index] - array_module.amax(other_logits, 1)


def to_features(x: FeatureMatrix) -> Any:
    """`x` in a dtype and layout that the kernels take. Stored activations are not copied."""
    if isinstance(x, torch.Tensor):
        features = x.detach() if x.dtype in (torch.bfloat16, torch.float16) else x.detach().float()
        return features.contiguous() if features.ndim == 2 and features.stride(1) != 1 else features
    array = np.asarray(x)
    if array.dtype == np.uint16:
        raise InvalidInputError("x is uint16: if these are bfloat16 bits, view them as a torch.bfloat16 tensor")
    return np.ascontiguousarray(array, dtype=np.float16 if array.dtype == np.float16 else np.float32)


def _to_output(values: Any, on_device: bool) -> Any:
    return values if on_device and is_on_gpu(values) else as_array(values)
