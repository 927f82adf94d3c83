"""Baseline probes, for comparison with logistic regression."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from probestore.probes.linear import LinearProbe

_HIDDEN_SIZE, _MIN_STEP_COUNT, _BATCH_SIZE = 64, 200, 256


def fit_mean_difference(x: torch.Tensor, y: NDArray) -> LinearProbe:
    """The nearest class mean, on standardised channels."""
    classes, rows = np.unique(y), x.float()
    mean, inverse_scale = _fit_standardizer(rows)
    class_means = (
        torch.stack([rows[torch.from_numpy(y == label)].mean(0) for label in classes]) - mean
    ) * inverse_scale
    weights = class_means * inverse_scale
    bias = -class_means.square().sum(1) / 2 - weights @ mean
    if len(classes) == 2:
        weights, bias = weights.diff(dim=0), bias.diff()
    return LinearProbe(weights.cpu().numpy(), bias.cpu().numpy(), tuple(classes))


@dataclass(frozen=True, eq=False)
class MlpProbe:
    """One hidden layer of ReLUs, on standardised channels."""

    classes: tuple[Any, ...]
    mean: torch.Tensor
    inverse_scale: torch.Tensor
    parameters: list[torch.Tensor]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = functional.linear((x.float() - self.mean) * self.inverse_scale, *self.parameters[:2]).relu()
        return functional.linear(hidden, *self.parameters[2:])

    @torch.no_grad()
    def logits(self, x: torch.Tensor) -> NDArray[np.float32]:
        return torch.cat([self.forward(block) for block in x.split(8192)]).cpu().numpy()


@torch.enable_grad()
def fit_mlp(x: torch.Tensor, y: NDArray, seed: int = 0) -> MlpProbe:
    (classes, class_indices), generator = np.unique(y, return_inverse=True), torch.Generator().manual_seed(seed)
    parameters = []
    for output_size, input_size in ((_HIDDEN_SIZE, x.shape[1]), (len(classes), _HIDDEN_SIZE)):
        parameters += [
            torch.randn(output_size, input_size, generator=generator) * 0.3 / input_size**0.5,
            torch.zeros(output_size),
        ]
    parameters = [parameter.to(x.device).requires_grad_() for parameter in parameters]
    probe = MlpProbe(tuple(classes.tolist()), *_fit_standardizer(x.float()), parameters)
    optimizer, targets = (
        torch.optim.Adam(parameters, 2e-3, weight_decay=1e-2),
        torch.from_numpy(class_indices).to(x.device),
    )
    for _ in range(max(_MIN_STEP_COUNT, 5 * len(x) // _BATCH_SIZE)):
        rows = torch.randint(len(x), (_BATCH_SIZE,), generator=generator)
        optimizer.zero_grad()
        functional.cross_entropy(probe.forward(x[rows]), targets[rows]).backward()
        optimizer.step()
    return probe


def _fit_standardizer(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    std, mean = torch.std_mean(rows, dim=0, correction=0)
    return mean, torch.where(std > 0, std.reciprocal(), 0)
