"""Simulated multi-exit scores and drifting outcomes, with known error rates."""

from collections.abc import Callable

import numpy as np
from scipy.special import expit

from probestore.calibration.drift import DriftMonitor
from probestore.calibration.multi_exit import FALLBACK_ALPHA_WEIGHT, ExitScores, calibrate_exits, select_exit_policy
from probestore.probes import calibrate

EXIT_SAVINGS = np.array([[0.9], [0.6], [0.3]])
IS_FIRST_EXIT = np.array([[True], [False], [False]])


def simulate_improving_exits(rng: np.random.Generator, row_count: int) -> ExitScores:
    """Each exit sees the answer with less noise. A fifth of the rows end before the last."""
    evidence = np.cumsum(rng.normal(0.8, 1.1, (3, row_count)), axis=0)
    scores = np.abs(evidence)
    scores[2, rng.random(row_count) < 0.2] = -np.inf
    return ExitScores(scores, evidence > 0)


def simulate_correlated_exits(rng: np.random.Generator, row_count: int) -> ExitScores:
    """Easy rows inflate each exit's own consistency, but all take the first. Each exit adds its own errors."""
    is_easy, overconfident_exit = rng.random(row_count) < 0.7, rng.integers(0, 3, row_count)
    scores = (
        np.where(is_easy, 3.0, np.where(overconfident_exit == np.arange(3)[:, None], 2.0, 0.0))
        + rng.random((3, row_count)) / 2
    )
    return ExitScores(scores, rng.random((3, row_count)) < np.where(is_easy, 0.99, expit(-0.2)))


def compute_savings(exits: np.ndarray) -> float:
    return float(EXIT_SAVINGS[exits[exits >= 0], 0].sum() / len(exits))


def measure_miss_rates(
    simulate: Callable[[np.random.Generator, int], ExitScores], trial_count: int, row_count: int
) -> dict[str, float]:
    """How often true consistency is under 0.9, for the joint certificate and for thresholds certified one by one."""
    rng = np.random.default_rng(0)
    population, outcomes = simulate(rng, 100_000), []

    def evaluate_threshold(scores: np.ndarray, threshold: float) -> tuple[bool, float]:
        exits = ExitScores(scores, population.correct).find_first_exits(threshold)
        exited_rows = np.flatnonzero(exits >= 0)
        is_correct = population.correct[exits[exited_rows], exited_rows]
        return bool(is_correct.sum() < 0.9 * len(exited_rows)), compute_savings(exits)

    for trial in range(trial_count):
        if trial % 20 == 0:
            select = simulate(rng, row_count)
            policy = select_exit_policy(select, np.broadcast_to(EXIT_SAVINGS, select.scores.shape), row_count)
            scales, offsets = (policy.scales, policy.offsets) if policy else (np.ones(3), np.zeros(3))
        calibration = simulate(rng, row_count)
        shifted = [sample.scores * scales[:, None] + offsets[:, None] for sample in (calibration, population)]
        single_exit_certificate = calibrate(
            calibration.scores[0], calibration.correct[0], confidence=1 - 0.1 * (FALLBACK_ALPHA_WEIGHT if policy else 1)
        )
        policies = [
            (
                np.where(IS_FIRST_EXIT, calibration.scores, -np.inf),
                np.where(IS_FIRST_EXIT, population.scores, -np.inf),
                single_exit_certificate.threshold,
            )
        ]
        if policy:
            policies += [
                (
                    *shifted,
                    calibrate_exits(ExitScores(shifted[0], calibration.correct), sequence=policy.sequence).threshold,
                )
            ]
        _, *joint = max(
            policies,
            key=lambda candidate: compute_savings(
                ExitScores(candidate[0], calibration.correct).find_first_exits(candidate[2])
            ),
        )
        separate_thresholds = np.array(
            [calibrate(*column).threshold for column in zip(calibration.scores, calibration.correct, strict=True)]
        )
        outcomes.append(
            [*evaluate_threshold(*joint), *evaluate_threshold(population.scores - separate_thresholds[:, None], 0)]
        )
    names = ["joint: missed", "joint: saved", "one by one: missed", "one by one: saved"]
    return dict(zip(names, np.mean(outcomes, axis=0).tolist(), strict=True))


def find_first_alarm(rng: np.random.Generator, *segments: tuple[float, int]) -> int | None:
    """The audit at which drift is detected, over segments of (consistency, audit count)."""
    monitor = DriftMonitor(0.9)
    for consistency, audit_count in segments:
        if any(map(monitor.update, (rng.random(audit_count) < consistency).tolist())):
            break
    return monitor.drifted_at
