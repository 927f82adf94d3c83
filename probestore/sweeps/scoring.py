"""Turns any method's logits into classes and scores, by the rule of a guard's `ExitHead`."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch

from probestore.guard import ExitHead
from probestore.kernels.arrays import as_array, is_on_gpu
from probestore.probes.array_ops import get_array_module
from probestore.probes.linear import LinearProbe
from probestore.sweeps.methods import Logits
from probestore.training.guarantee_spec import Scores
from probestore.training.splits import IndexArray

LOWEST_LOGIT = -1e30
_NO_PREDICTION = -2  # It equals no target, not even the -1 of an unparsed completion.


def score_logits(
    batches: Sequence[Logits], class_count: int, alarm_class: int | None = None
) -> tuple[list[IndexArray], list[Scores]]:
    """Each batch's classes, on the host, and its scores, on the device of its logits.

    A batch is [rows, class_count], with an optional last column for unparsed completions. A row with NaN scores -inf.
    """
    array_module = get_array_module(batches[0])
    logits = array_module.concatenate(batches)
    head = ExitHead(_build_identity_probe(class_count, logits.shape[1]), 0, "float32", alarm_class)
    score_states = head.score_on_device if is_on_gpu(logits) else head.score_states
    predicted, scores = score_states(torch.as_tensor(make_finite(logits)))
    is_missing = array_module.isnan(logits).any(1)
    predicted = as_array(array_module.where(is_missing, _NO_PREDICTION, predicted))
    scores = array_module.where(is_missing, -np.inf, scores)
    slices = [slice(*bounds) for bounds in pairwise(np.cumsum([0, *map(len, batches)]).tolist())]
    return [predicted[batch_slice] for batch_slice in slices], [scores[batch_slice] for batch_slice in slices]


def make_finite(logits: Logits) -> Logits:
    return get_array_module(logits).nan_to_num(logits, nan=0.0, neginf=LOWEST_LOGIT)


def _build_identity_probe(class_count: int, column_count: int) -> LinearProbe:
    """A probe whose logits are its inputs, with the unparsed class moved first."""
    weights = np.roll(np.eye(column_count, dtype=np.float32), column_count - class_count, axis=0)
    if column_count == 2:
        weights = weights[1:] - weights[:1]
    classes = tuple(range(class_count - column_count, class_count))
    return LinearProbe(weights, np.zeros(len(weights), np.float32), classes)
