"""Probes and baselines. For each C, a method returns one [rows, classes] array of logits for each training set."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from probestore import kernels
from probestore.kernels.arrays import allocate_empty, is_on_gpu
from probestore.probes.baselines import fit_mean_difference, fit_mlp
from probestore.probes.linear import LinearProbe
from probestore.probes.logistic import fit_probes
from probestore.training.splits import IndexArray

Logits = NDArray[np.float32] | torch.Tensor  # a tensor only on a GPU
LogitsByC = dict[float | None, list[Logits]]  # by C, where the method has one


@dataclass(frozen=True)
class FitInputs:
    targets: IndexArray
    class_count: int
    train_sets: Sequence[IndexArray]
    c_values: Sequence[float]
    is_balanced: bool

    def expand_logits(self, logits: Logits, classes: Sequence[int]) -> Logits:
        """Return a column for every class: -inf for one that is not in `classes`."""
        expanded = allocate_empty(logits, (len(logits), self.class_count), "float32")
        expanded[...] = -np.inf
        expanded[:, list(classes[len(classes) - logits.shape[1] :])] = logits
        if logits.shape[1] < len(classes):
            expanded[:, classes[0]] = 0
        return expanded


def fit_linear(inputs: FitInputs, states: torch.Tensor) -> LogitsByC:
    masks = [np.bincount(train_rows, minlength=len(states)) > 0 for train_rows in inputs.train_sets]
    probes = fit_probes(states, inputs.targets, inputs.c_values, masks, inputs.is_balanced)
    logits = _compute_logits(inputs, probes, states)
    return {c_value: logits[index :: len(inputs.c_values)] for index, c_value in enumerate(inputs.c_values)}


def fit_centroids(inputs: FitInputs, states: torch.Tensor) -> LogitsByC:
    probes = [fit_mean_difference(states[train_rows], inputs.targets[train_rows]) for train_rows in inputs.train_sets]
    return {None: _compute_logits(inputs, probes, states)}


def fit_networks(inputs: FitInputs, states: torch.Tensor) -> LogitsByC:
    networks = [
        fit_mlp(states[train_rows], inputs.targets[train_rows], seed)
        for seed, train_rows in enumerate(inputs.train_sets)
    ]
    return {None: [inputs.expand_logits(network.logits(states), network.classes) for network in networks]}


def fit_shuffled_labels(inputs: FitInputs, states: torch.Tensor) -> LogitsByC:
    """The control for a probe: each seed permutes the labels of its own training rows."""
    logits_by_c: LogitsByC = {c_value: [] for c_value in inputs.c_values}
    for seed, train_rows in enumerate(inputs.train_sets):
        targets = inputs.targets.copy()
        targets[train_rows] = np.random.default_rng([seed, 1]).permutation(targets[train_rows])
        for c_value, logits in fit_linear(replace(inputs, targets=targets, train_sets=[train_rows]), states).items():
            logits_by_c[c_value] += logits
    return logits_by_c


def predict_random(inputs: FitInputs) -> LogitsByC:
    shape = len(inputs.targets), inputs.class_count
    return {None: [np.random.default_rng(seed).random(shape, np.float32) for seed in range(len(inputs.train_sets))]}


def predict_majority(inputs: FitInputs) -> LogitsByC:
    counts = (np.bincount(inputs.targets[train_rows], minlength=inputs.class_count) for train_rows in inputs.train_sets)
    return {None: [np.tile(np.log1p(count, dtype=np.float32), (len(inputs.targets), 1)) for count in counts]}


def predict_direct_answer(inputs: FitInputs, answers: IndexArray, logprobs: NDArray) -> LogitsByC:
    """Rows are ranked by the probability of their answer: its logit is above zero, and rises with it."""
    logits = np.zeros((len(answers), inputs.class_count), np.float32)
    logits[answers < 0] = np.nan
    answered_rows = np.flatnonzero(answers >= 0)
    logits[answered_rows, answers[answered_rows]] = 1 / (1e-6 - logprobs[answered_rows].clip(max=0))
    return {None: [logits] * len(inputs.train_sets)}


def _compute_logits(inputs: FitInputs, probes: Sequence[LinearProbe], states: torch.Tensor) -> list[Logits]:
    """Every probe in one pass over the states."""
    weights, bias = (np.concatenate([getattr(probe, name) for probe in probes]) for name in ("weights", "bias"))
    logits: Any = kernels.score(states, weights, bias)
    logits = logits if is_on_gpu(logits) else logits.numpy()
    bounds = pairwise(np.cumsum([0, *(len(probe.bias) for probe in probes)]).tolist())
    return [
        inputs.expand_logits(logits[:, start:end], probe.classes)
        for (start, end), probe in zip(bounds, probes, strict=True)
    ]
