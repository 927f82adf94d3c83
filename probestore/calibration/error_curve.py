"""A smooth estimate of the error rate as a function of the score.

It guides model selection and sample size estimates, and no guarantee depends on it. The model is a Bayesian logistic
regression with a linear term in the score, which a logit margin should follow, and an intercept for each bin of ranks.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from probestore.calibration.labeled_scores import LabeledScores

_BIN_EDGES = np.array([0.02, 0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8])
_LINEAR_PRIOR_STD, _BIN_PRIOR_STD = 3.0, 0.5  # in logits
_MAX_POINTS = 512


@dataclass(frozen=True)
class ErrorCurve:
    """Rows are pooled into points, in descending order of score. Rows with a score of -inf are excluded."""

    coverage: NDArray  # the fraction of all rows that score at or above each point
    features: NDArray
    mean: NDArray  # of the coefficients' posterior, by the Laplace approximation
    covariance: NDArray

    def estimate_error_rates(self) -> tuple[NDArray, NDArray]:
        """The error rate of the rows at or above each point, and the variance of that estimate."""
        point_rates, widths = expit(self.features @ self.mean), np.diff(self.coverage, prepend=0)
        point_gradients = self.features * (widths * point_rates * (1 - point_rates))[:, None]
        gradients = np.cumsum(point_gradients, 0) / self.coverage[:, None]
        return np.cumsum(widths * point_rates) / self.coverage, (gradients @ self.covariance * gradients).sum(1)

    def sample_error_counts(self, ranks: NDArray, row_count: int, sample_count: int) -> NDArray:
        """[samples, ranks]: posterior predictive error counts among the top `ranks` of `row_count` new rows."""
        rng = np.random.default_rng(0)
        coefficients = rng.multivariate_normal(self.mean, self.covariance, sample_count, method="cholesky")
        # The fraction of all rows that belongs to each point and lies between two consecutive ranks.
        starts, widths = np.r_[0, self.coverage[:-1]], np.diff(self.coverage, prepend=0)
        overlap = np.diff(np.clip(np.r_[0, ranks] / row_count - starts[:, None], 0, widths[:, None]), axis=1)
        rates = expit(coefficients @ self.features.T) @ overlap / overlap.sum(0).clip(min=1e-12)
        return rng.binomial(np.diff(ranks, prepend=0), rates.clip(0, 1)).cumsum(1)


def fit_error_curves(columns: LabeledScores) -> dict[int, ErrorCurve]:
    """By column index. A column with no finite score has none. Columns with equal finite counts share one search."""
    curves, finite_counts = {}, columns.count_finite_rows().n_rows
    for finite_count in set(finite_counts.tolist()) - {0}:
        indices = np.flatnonzero(finite_counts == finite_count).tolist()
        ranks = np.unique(np.linspace(0, finite_count - 1, _MAX_POINTS).round().astype(int)) + 1
        thresholds, selected_counts, error_counts = columns.take_columns(indices).count_at_ranks(ranks)
        for index, *points in zip(indices, thresholds.T, selected_counts.T, error_counts.T, strict=True):
            curves[index] = _fit_error_curve(columns.row_count, *points)
    return curves


def _fit_error_curve(
    row_count: int, thresholds: NDArray, selected_counts: NDArray, error_counts: NDArray
) -> ErrorCurve:
    selected_counts, indices = np.unique(selected_counts, return_index=True)
    point_sizes, point_errors = np.diff(selected_counts, prepend=0), np.diff(error_counts[indices], prepend=0)
    scores = thresholds[indices].clip(-1e100, 1e100)
    scores -= np.average(scores, weights=point_sizes)
    scores /= np.sqrt(np.average(scores**2, weights=point_sizes)) or 1.0
    bin_indices = np.searchsorted(_BIN_EDGES, (selected_counts - point_sizes / 2) / selected_counts[-1])
    bin_features = _BIN_PRIOR_STD / _LINEAR_PRIOR_STD * np.eye(len(_BIN_EDGES) + 1)[bin_indices]
    features = np.column_stack([np.ones(len(scores)), scores, bin_features])
    return ErrorCurve(
        selected_counts / row_count, features, *fit_logistic_posterior(features, point_errors, point_sizes)
    )


def fit_logistic_posterior(features: NDArray, event_counts: NDArray, trial_counts: NDArray) -> tuple[NDArray, NDArray]:
    """The mean and covariance of a binomial regression's coefficients, by damped Newton steps."""
    prior_precision = np.eye(features.shape[1]) / _LINEAR_PRIOR_STD**2
    mean = np.zeros(len(prior_precision))
    for _ in range(50):
        rates = expit(features @ mean)
        precision = (features.T * (trial_counts * rates * (1 - rates))) @ features + prior_precision
        step = np.linalg.solve(precision, features.T @ (event_counts - trial_counts * rates) - prior_precision @ mean)
        mean += step / max(1.0, np.abs(step).max() / 2)
        if np.abs(step).max() < 1e-4:
            break
    return mean, np.linalg.inv(precision)
