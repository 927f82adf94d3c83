"""Maps hidden states to classes and scores. Selection, calibration and the live guard all use this one path."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from probestore.kernels.arrays import as_array, is_on_gpu, to_device_of
from probestore.layers import Layer
from probestore.models.devices import get_torch_dtype
from probestore.probes.array_ops import get_array_module
from probestore.probes.linear import LinearProbe, compute_class_margin


@dataclass(frozen=True)
class ExitHead:
    """The probe of the exit point after `decode_step` generated tokens. Its score is margin * `scale` + `offset`.

    `probe.classes` and `positive_class`, which only an alarm has, are indices into the behaviour's classes. The probe's
    first class may be -1, for completions that cannot be parsed. Where its logit is the largest, the runner-up is
    predicted, with a negative margin. States are scored on their device, and a score that is not finite becomes -inf.
    """

    probe: LinearProbe
    layer: Layer
    store_dtype: str
    positive_class: int | None
    decode_step: int = 0
    scale: float = 1.0
    offset: float = 0.0

    def predict_states(self, states: torch.Tensor) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Each row's class and score, in one copy from a GPU. For an alarm it is the likeliest negative class."""
        class_indices, scores = self._compute_predictions(states)
        if is_on_gpu(scores):
            class_indices, scores = as_array(torch.stack([class_indices.float(), scores]))
        return self._get_predicted_classes()[class_indices.astype(np.int64)], scores

    def score_states(self, states: torch.Tensor) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """The class that acting on each row asserts, which for an alarm is `positive_class`, and the row's score."""
        classes, scores = self.predict_states(states)
        return classes if self.positive_class is None else np.full_like(classes, self.positive_class), scores

    def score_on_device(self, states: torch.Tensor) -> tuple[Any, Any]:
        """`score_states`, whose results for CUDA states are tensors on their device."""
        class_indices, scores = self._compute_predictions(states)
        if self.positive_class is not None:
            return get_array_module(scores).full_like(class_indices, self.positive_class), scores
        return to_device_of(scores, "classes", self._get_predicted_classes(), "int64")[class_indices], scores

    def _get_predicted_classes(self) -> NDArray[np.int64]:
        """`probe.classes` without -1 and `positive_class`."""
        classes = [label for label in self.probe.classes if label >= 0 and label != self.positive_class]
        # A probe of `positive_class` against unparsed completions has no negative class, so the first one is used.
        return np.array(classes or [int(self.positive_class == 0)], np.int64)

    def _compute_predictions(self, states: torch.Tensor) -> tuple[Any, Any]:
        """Indices into `_get_predicted_classes()`, and scores: CUDA tensors for CUDA states, and otherwise arrays."""
        probe, first_index = self.probe, int(self.probe.classes[0] < 0)
        features = states.detach().to(states.device if is_on_gpu(states) else "cpu", get_torch_dtype(self.store_dtype))
        if self.positive_class is not None:
            logits, positive_index = probe.logits(features, on_device=True), probe.classes.index(self.positive_class)
            margins, array_module = compute_class_margin(logits, positive_index), get_array_module(logits)
            negative_logits = array_module.hstack(
                [logits[:, first_index:positive_index], logits[:, positive_index + 1 :]]
            )
            class_indices = (negative_logits if negative_logits.shape[1] else logits[:, :1]).argmax(1)
        else:
            class_indices, margins = probe.decide(features, on_device=True)
            array_module = get_array_module(margins)
            if first_index:
                is_unparsed, runner_up = class_indices == 0, probe.logits(features, on_device=True)[:, 1:].argmax(1)
                class_indices = array_module.where(is_unparsed, runner_up, class_indices - 1)
                margins = array_module.where(is_unparsed, -margins, margins)
        scores = margins * float(self.scale) + float(self.offset)  # A Python float leaves the dtype at float32.
        return class_indices, array_module.where(array_module.isfinite(scores), scores, -np.inf)
