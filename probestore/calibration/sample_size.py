"""Estimates the additional calibration rows that an uncertified probe needs."""

import math

import numpy as np
from scipy.special import ndtri

from probestore.calibration.binomial import compute_delta, compute_min_sample_size
from probestore.calibration.error_curve import fit_error_curves
from probestore.calibration.labeled_scores import LabeledScores

_POWER = 0.75


def estimate_additional_rows(columns: LabeledScores, target: float, confidence: float) -> list[int | None]:
    """For each column, the rows that would pass with probability _POWER under its error curve, or None."""
    delta, row_count = compute_delta(confidence), columns.row_count
    min_sample_size, curves = compute_min_sample_size(target, delta), fit_error_curves(columns)
    _, finite_counts, error_counts = columns.count_finite_rows()
    estimates: list[int | None] = [None] * columns.column_count
    for index, finite_count in enumerate(finite_counts.tolist()):
        if not error_counts[index] and finite_count < min_sample_size:
            estimates[index] = math.ceil(min_sample_size * max(row_count, 1) / max(finite_count, 1)) - row_count
            continue
        rates, _ = curves[index].estimate_error_rates()
        if (is_feasible := rates < 1 - target).any():
            rates, coverage = rates[is_feasible], curves[index].coverage[is_feasible]
            noise = -ndtri(delta) * np.sqrt(target * (1 - target)) + ndtri(_POWER) * np.sqrt(rates * (1 - rates))
            total_count = (np.maximum((noise / (1 - target - rates)) ** 2, min_sample_size) / coverage).min()
            # If `row_count` should have sufficed, the sample is atypical, and it takes half as many to outweigh it.
            estimates[index] = math.ceil(max(total_count - row_count, row_count / 2, min_sample_size - row_count))
    return estimates
