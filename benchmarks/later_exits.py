"""Simulations with known truth: one certificate for several exit points, and the drift monitor."""

import argparse

import numpy as np

from benchmarks.common import report_results
from testing.simulated_exits import (
    find_first_alarm,
    measure_miss_rates,
    simulate_correlated_exits,
    simulate_improving_exits,
)


def measure_drift_detection(trials: int) -> dict[str, float]:
    rng, metrics = np.random.default_rng(0), {}
    false_alarms = [find_first_alarm(rng, (0.9, 5000)) is not None for _ in range(trials)]
    metrics["false alarms in 5,000 audits, exactly at the target"] = float(np.mean(false_alarms))
    for audits_before_change in (0, 4500):
        alarms = [find_first_alarm(rng, (0.93, audits_before_change), (0.75, 5000)) or np.inf for _ in range(trials)]
        metrics[f"median audits to the alarm, after {audits_before_change:,} healthy ones"] = (
            float(np.median(alarms)) - audits_before_change
        )
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    trials = parser.parse_args().trials
    cases = [
        (case, row_count) for case in (simulate_improving_exits, simulate_correlated_exits) for row_count in (300, 2000)
    ]
    report_results(
        "later-exits",
        [
            {"case": case.__name__, "rows": row_count, **measure_miss_rates(case, trials, row_count)}
            for case, row_count in cases
        ],
    )
    report_results(
        "drift", [{"figure": name, "value": value} for name, value in measure_drift_detection(trials).items()]
    )


if __name__ == "__main__":
    main()
