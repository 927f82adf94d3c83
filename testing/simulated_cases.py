"""Simulated distributions for which every threshold's true coverage and consistency are known."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import expit, logit, ndtr, ndtri

from probestore.probes import calibrate, coverage_merit, one_per_group, plan_candidates

TARGET = CONFIDENCE = 0.9
_QUANTILES = (np.arange(200_000) + 0.5) / 200_000
_MAX_SELECT_ROWS = 2000


@dataclass(frozen=True)
class SimulatedDistribution:
    """A request has a uniform quantile from 0 (the highest score) to 1, which sets its score and error rate."""

    compute_scores: Callable[[NDArray], NDArray]
    compute_error_rates: Callable[[NDArray], NDArray]

    @cached_property
    def _lookup_table(self) -> tuple[NDArray, NDArray]:
        return -self.compute_scores(_QUANTILES), 1 - np.cumsum(self.compute_error_rates(_QUANTILES)) / np.arange(
            1, len(_QUANTILES) + 1
        )

    def evaluate_threshold(self, threshold: float) -> tuple[float, bool]:
        """The threshold's coverage, and whether it misses the target."""
        negated_scores, consistency = self._lookup_table
        selected_count = np.searchsorted(negated_scores, -threshold, side="right")
        return selected_count / len(_QUANTILES), bool(selected_count and consistency[selected_count - 1] < TARGET)

    @cached_property
    def max_coverage(self) -> float:
        """The highest coverage of any threshold that meets the target."""
        negated_scores, consistency = self._lookup_table
        meets_target = (consistency >= TARGET) & np.append(np.diff(negated_scores) > 0, True)
        return float((np.flatnonzero(meets_target).max(initial=-1) + 1) / len(_QUANTILES))

    def sample(self, rng: np.random.Generator, row_count: int) -> tuple[NDArray, NDArray]:
        quantiles = rng.random(row_count)
        return self.compute_scores(quantiles), rng.random(row_count) >= self.compute_error_rates(quantiles)

    def sample_groups(self, rng: np.random.Generator, row_count: int) -> tuple[NDArray, NDArray, NDArray]:
        """Groups of about four near-duplicates, which score alike and tend to be wrong together."""
        groups = np.cumsum(rng.random(row_count) < 0.25)
        quantiles = ndtr(
            np.sqrt(0.95) * rng.normal(size=row_count + 1)[groups] + np.sqrt(0.05) * rng.normal(size=row_count)
        )
        return (
            self.compute_scores(quantiles),
            rng.random(row_count + 1)[groups] >= self.compute_error_rates(quantiles),
            groups,
        )


@dataclass(frozen=True)
class Trial:
    distribution: SimulatedDistribution
    select: tuple[NDArray, NDArray]
    calibration: tuple[NDArray, NDArray]


@dataclass(frozen=True)
class Case:
    """The select rows choose one of `layers`. An alarm's score is the logit of its class."""

    layers: list[SimulatedDistribution] = field(default_factory=list)
    is_grouped: bool = False
    is_alarm: bool = False

    @property
    def max_coverage(self) -> float:
        return max(layer.max_coverage for layer in self.layers)

    def sample(self, rng: np.random.Generator, row_count: int) -> Trial:
        """`row_count` calibration rows and half as many select rows, before one of each group is kept."""
        select_samples = [
            self._sample_layer(layer, rng, min(row_count // 2, _MAX_SELECT_ROWS)) for layer in self.layers
        ]
        best_index = (
            int(np.argmax([coverage_merit(*select, row_count) for select in select_samples]))
            if len(select_samples) > 1
            else 0
        )
        return Trial(
            self.layers[best_index],
            select_samples[best_index],
            self._sample_layer(self.layers[best_index], rng, row_count),
        )

    def _sample_layer(
        self, distribution: SimulatedDistribution, rng: np.random.Generator, row_count: int
    ) -> tuple[NDArray, NDArray]:
        if not self.is_grouped:
            return distribution.sample(rng, row_count)
        scores, correct, groups = distribution.sample_groups(rng, row_count)
        kept_rows = one_per_group(groups)
        return scores[kept_rows], correct[kept_rows]


def compute_half_normal_scores(quantiles: NDArray) -> NDArray:
    return -ndtri(quantiles / 2)


def build_smooth_distribution(max_coverage: float, unparsed_rate: float = 0.0) -> SimulatedDistribution:
    """Calibrated half-normal margins. Unparsed rows, whatever their score, count as errors."""

    def compute_error_rates(scale: float, quantiles: NDArray) -> NDArray:
        return unparsed_rate + (1 - unparsed_rate) * expit(-scale * compute_half_normal_scores(quantiles))

    covered_quantiles = (np.arange(5000) + 0.5) / 5000 * max_coverage
    scale = brentq(lambda scale: compute_error_rates(scale, covered_quantiles).mean() - (1 - TARGET), 0.1, 20)
    return SimulatedDistribution(
        lambda quantiles: scale * compute_half_normal_scores(quantiles),
        lambda quantiles: compute_error_rates(scale, quantiles),
    )


def build_misleading_distribution(compute_error_rates: Callable[[NDArray], NDArray]) -> SimulatedDistribution:
    """Half-normal margins that are unrelated to the error rates."""
    return SimulatedDistribution(lambda quantiles: 2 * compute_half_normal_scores(quantiles), compute_error_rates)


def _round_scores(distribution: SimulatedDistribution) -> SimulatedDistribution:
    """Seven scores in all, the highest saturated."""
    levels = np.r_[0.25:3:0.5, 20]
    return SimulatedDistribution(
        lambda quantiles: levels[np.minimum(2 * distribution.compute_scores(quantiles), 6).astype(int)],
        distribution.compute_error_rates,
    )


def _compute_rare_class_logits(quantiles: NDArray) -> NDArray:
    return -6 * ndtri(quantiles) - 10


CASES = {
    "smooth, hard": Case([build_smooth_distribution(0.4)]),
    "linear, hard": Case(
        [SimulatedDistribution(lambda quantiles: -logit(quantiles / 2), lambda quantiles: quantiles / 2)]
    ),
    "smooth": Case([build_smooth_distribution(0.75)]),
    "easy": Case(
        [
            SimulatedDistribution(
                lambda quantiles: 10 * compute_half_normal_scores(quantiles),
                lambda quantiles: expit(-10 * compute_half_normal_scores(quantiles)),
            )
        ]
    ),
    "just impossible": Case([build_misleading_distribution(lambda quantiles: np.full_like(quantiles, 0.101))]),
    "ties": Case([_round_scores(build_smooth_distribution(0.6))]),
    "rare class": Case(
        [
            SimulatedDistribution(
                _compute_rare_class_logits, lambda quantiles: expit(-_compute_rare_class_logits(quantiles))
            )
        ],
        is_alarm=True,
    ),
    "groups": Case([build_smooth_distribution(0.75)], is_grouped=True),
    "unparsed": Case([build_smooth_distribution(0.6, unparsed_rate=0.04)]),
    "good, bad, good": Case(
        [
            build_misleading_distribution(
                lambda quantiles: np.select(
                    [quantiles < 0.1, quantiles < 0.2, quantiles < 0.7], [0.02, 0.3, 0.02], 0.35
                )
            )
        ]
    ),
    "confident mistakes": Case(
        [build_misleading_distribution(lambda quantiles: np.where(quantiles < 0.04, 0.4, 0.02 + 0.35 * quantiles**3))]
    ),
    "30 layers": Case([build_smooth_distribution(0.6 - 0.5 * (layer / 22 - 1) ** 2) for layer in range(30)]),
}


def sample_trials(name: str, row_count: int, trial_count: int, seed: int) -> list[Trial]:
    rng = np.random.default_rng([seed, zlib.crc32(name.encode()), row_count])
    return [CASES[name].sample(rng, row_count) for _ in range(trial_count)]


def compute_thresholds(trials: Sequence[Trial]) -> dict[str, list[float]]:
    sequences = [plan_candidates(*trial.select, len(trial.calibration[0])) for trial in trials]
    return {
        "certified": [
            calibrate(*trial.calibration, candidates=sequence).threshold
            for trial, sequence in zip(trials, sequences, strict=True)
        ],
        "no select": [calibrate(*trial.calibration).threshold for trial in trials],
        "empirical": [calibrate(*trial.calibration, rule="empirical").threshold for trial in trials],
    }


def evaluate_thresholds(trials: Sequence[Trial], thresholds: Any) -> NDArray:
    """[2, trials]: each threshold's true coverage, and whether it misses the target."""
    return np.array(
        [trial.distribution.evaluate_threshold(threshold) for trial, threshold in zip(trials, thresholds, strict=True)]
    ).T
