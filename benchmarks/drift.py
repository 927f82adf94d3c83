"""Drift on real data: one run's guard, on its own traffic and then on that of another run with the same recipe.

python -m benchmarks.drift RUN OTHER_RUN... [--live]

Audits are drawn, with replacement, from the stored rows on which the guard exits. `--live` also serves the last run's
rows through the model, auditing half of the exits.
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import probestore as ps
from benchmarks.common import report_results
from probestore.recipes.labels import Labels
from probestore.training.guarantee_spec import GuaranteeSpec
from probestore.training.labeled_activations import LabeledActivations
from probestore.workflows.outputs import LABELS_FILE

TRIAL_COUNT, AUDITS_BEFORE_SHIFT, AUDITS_AFTER_SHIFT = 200, 1000, 5000


def compute_audit_outcomes(guard: ps.Guard, run: Path, split: str | None = None) -> np.ndarray:
    """Whether each exit is correct."""
    table = pq.read_table(run / LABELS_FILE)
    labels, splits = table["label"].to_numpy(), table["split"].to_numpy()
    rows = np.flatnonzero(splits == (split or splits))
    activations = LabeledActivations(
        ps.open(run / "store.zarr"), Labels.from_column(tuple(guard.saved.classes), labels), np.ones(len(labels), bool)
    )
    exit_scores = activations.score_exits(guard.saved.exit_heads, rows, GuaranteeSpec())[1]
    exits = exit_scores.find_first_exits(guard.certificate.threshold)
    return exit_scores.correct[exits, np.arange(len(rows))][exits >= 0]


def measure_detection_delay(
    guard: ps.Guard, source_outcomes: np.ndarray, shifted_outcomes: np.ndarray, seed: int
) -> float:
    rng, monitor = np.random.default_rng(seed), ps.DriftMonitor(guard.certificate.target)
    outcomes = np.r_[rng.choice(source_outcomes, AUDITS_BEFORE_SHIFT), rng.choice(shifted_outcomes, AUDITS_AFTER_SHIFT)]
    any(map(monitor.update, outcomes))
    return (monitor.drifted_at or np.inf) - AUDITS_BEFORE_SHIFT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("others", type=Path, nargs="+")
    parser.add_argument("--live", action="store_true")
    options = parser.parse_args()
    guard, table = ps.Guard.load(options.run / "guard", lazy=True, audit=0.5), []
    source_outcomes = compute_audit_outcomes(guard, options.run, "test")
    for run in (options.run, *options.others):
        shifted_outcomes = source_outcomes if run == options.run else compute_audit_outcomes(guard, run)
        delays = np.array(
            [measure_detection_delay(guard, source_outcomes, shifted_outcomes, seed) for seed in range(TRIAL_COUNT)]
        )
        metrics = {
            "consistency": shifted_outcomes.mean(),
            "alarms": np.isfinite(delays).mean(),
            "median audits": np.median(delays),
        }
        table.append({"traffic": run.name, "exits": len(shifted_outcomes), **metrics})
    report_results("drift-on-data", table)
    if options.live:
        rows = ps.open(options.others[-1] / "store.zarr").inputs.to_pylist()
        for start in range(0, len(rows), 100):
            drifted = guard.monitor.drifted
            exit_count = sum(result.exited for result in guard.generate(rows[start : start + 100]))
            print(f"rows {start} to {start + 99}: {exit_count} exits, {guard.monitor}")
            if drifted:
                break


if __name__ == "__main__":
    main()
