"""Synthetic activations, and the scikit-learn fits that `fit_probes` is compared with."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import logsumexp
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from probestore.probes import LinearProbe


def generate_synthetic_rows(
    row_count: int, feature_count: int, class_count: int = 2, noise: float = 0.5
) -> tuple[torch.Tensor, NDArray]:
    """Shaped like activations: variances that fall as 1 / rank, uneven scales and a few very large channels."""
    torch.manual_seed(0)
    latent = torch.randn(row_count, feature_count) * torch.arange(1, feature_count + 1) ** -0.5
    signal = latent @ torch.randn(feature_count, class_count)
    labels = (signal / signal.std() + noise * torch.randn(row_count, class_count)).argmax(1)
    # A Fourier transform spreads each direction over every channel, much faster than a random rotation.
    mixed = torch.fft.fft(latent[:, torch.randperm(feature_count)])
    x = (mixed.real + mixed.imag + torch.randn(feature_count)) * torch.randn(feature_count).exp()
    x[:, :3] = 30 * x[:, :3] + 500
    return x.bfloat16(), labels.numpy()


def compute_objective(probe: LinearProbe, x: NDArray, y: NDArray, C: float) -> float:
    """scikit-learn's objective on standardised inputs, in float64."""
    logits = x @ probe.weights.T.astype(np.float64) + probe.bias
    logits = np.hstack([0 * logits, logits]) if len(probe.classes) == 2 else logits
    loss = logsumexp(logits - logits[np.arange(len(y)), np.searchsorted(probe.classes, y), None], axis=1).sum()
    return float(loss + ((probe.weights * x.std(0)) ** 2).sum() / (2 * C))


def fit_scikit_learn_path(x: NDArray, y: NDArray, c_values: tuple, **settings: Any) -> list[LinearProbe]:
    """One training set at each C, standardised once."""
    scaler, model, probes = StandardScaler(), LogisticRegression(max_iter=100_000, **settings), []
    standardised = scaler.fit_transform(x)
    for C in c_values:
        weights = model.set_params(alpha=1 / C).fit(standardised, y).coef_ / scaler.scale_
        probes.append(LinearProbe(weights, model.intercept_ - weights @ scaler.mean_, tuple(model.classes_)))
    return probes
