"""The certified rule's miss rate and coverage. Seeded simulations against MAPIE and crepes."""

import argparse
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, softmax

from benchmarks.common import report_results
from probestore.probes import calibrate_recall, prediction_sets
from testing.simulated_cases import CASES, TARGET, Trial, compute_thresholds, evaluate_thresholds, sample_trials


def run_peers(python: str, **arrays: Any) -> dict[str, NDArray]:
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "input.npz"), Path(directory, "output.npz")
        np.savez(input_path, **arrays)
        subprocess.run([python, "-m", "benchmarks.guarantee_peers", input_path, output_path], check=True)
        return dict(np.load(output_path))


def compute_mapie_thresholds(python: str, trials: Sequence[Trial], is_alarm: bool) -> dict[str, NDArray]:
    arrays: dict[str, Any] = {"alarm": is_alarm}
    columns = zip(*((*trial.select, *trial.calibration) for trial in trials), strict=True)
    for name, column in zip(("select", "select_correct", "scores", "correct"), columns, strict=True):
        arrays |= {name: np.concatenate(column), f"{name}_ends": np.cumsum([len(part) for part in column])}
    return run_peers(python, **arrays)


def compare_rules(
    python: str, names: Sequence[str], row_count: int, trial_count: int, seed: int
) -> list[dict[str, Any]]:
    """Coverages are fractions of the maximum.

    "tuned" is the one setting of MAPIE's sequence that does best over all the cases at this size. "hindsight" is
    the best setting for each case, which needs the true error rates.
    """
    table, certified_coverages, tuned_coverages = [], [], []
    for name in names:
        case, trials = CASES[name], sample_trials(name, row_count, trial_count, seed)
        peers = compute_mapie_thresholds(python, trials, case.is_alarm)
        results = {
            rule: evaluate_thresholds(trials, thresholds) for rule, thresholds in compute_thresholds(trials).items()
        }
        results["MAPIE"] = evaluate_thresholds(trials, peers["default"])
        scale = 1 / case.max_coverage if case.max_coverage else 0.0
        table.append(
            {"case": name, "rows": row_count, "possible": case.max_coverage}
            | {f"{rule} misses": results[rule][1].mean() for rule in ("certified", "no select", "empirical")}
            | {rule: results[rule][0].mean() * scale for rule in ("certified", "no select", "MAPIE")}
        )
        certified_coverages.append(results["certified"][0] * scale)
        tuned_coverages.append([evaluate_thresholds(trials, thresholds)[0] * scale for thresholds in peers["tuned"].T])
    best_setting = np.mean(tuned_coverages, axis=(0, 2)).argmax()
    for row, certified_coverage, peer_results in zip(
        table, certified_coverages, np.array(tuned_coverages), strict=True
    ):
        row["tuned"], row["hindsight"] = peer_results[best_setting].mean(), peer_results.mean(1).max()
        row["error of certified - tuned"] = (certified_coverage - peer_results[best_setting]).std() / np.sqrt(
            trial_count
        )
    return table


def measure_recall(trial_count: int, seed: int) -> list[dict[str, Any]]:
    """One row in ten is positive, and positive rows score as a standard normal."""
    rng, table = np.random.default_rng(seed), []
    for row_count in (300, 1000, 20_000):
        samples = [(rng.normal(size=row_count), rng.random(row_count) < 0.1) for _ in range(trial_count)]
        for rule in ("certified", "empirical"):
            thresholds = np.array([calibrate_recall(*sample, rule=rule).threshold for sample in samples])
            recalls = ndtr(-thresholds[np.isfinite(thresholds)])
            table.append(
                {
                    "rows": row_count,
                    "rule": rule,
                    "misses": (recalls < TARGET).sum() / trial_count,
                    "recall": recalls.mean(),
                }
            )
    return table


def compare_prediction_sets(python: str, seed: int) -> list[dict[str, Any]]:
    rng, table = np.random.default_rng(seed), []
    for row_count, alpha in ((100, 0.1), (999, 0.05), (20_000, 0.2)):
        probabilities = softmax(2 * rng.normal(size=(row_count + 20_000, 5)), axis=1)
        labels = rng.multinomial(1, probabilities).argmax(1)
        actual_sets = prediction_sets(probabilities[:row_count], labels[:row_count], probabilities[row_count:], alpha)
        peers = run_peers(
            python,
            calibration_probabilities=probabilities[:row_count],
            labels=labels[:row_count],
            test_probabilities=probabilities[row_count:],
            alpha=alpha,
        )
        table.append(
            {
                "rows": row_count,
                "alpha": alpha,
                "covered": actual_sets[np.arange(len(actual_sets)), labels[row_count:]].mean(),
            }
            | {
                f"sets unlike {peer}'s": int((actual_sets != peer_results).any(1).sum())
                for peer, peer_results in peers.items()
            }
        )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers-python", default=".venv-peers/bin/python")
    parser.add_argument("--calibrations", type=int, default=1000)
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 1000, 20_000])
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    report_results("guarantee-sets", compare_prediction_sets(args.peers_python, args.seed))
    report_results("guarantee-recall", measure_recall(args.calibrations, args.seed))
    for row_count in args.rows:
        report_results(
            f"guarantee-{row_count}",
            compare_rules(args.peers_python, args.cases, row_count, args.calibrations, args.seed),
        )


if __name__ == "__main__":
    main()
