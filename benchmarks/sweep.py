"""`probestore sweep --over layer`, start-up included, against a script of zarr-python and scikit-learn.

python -m benchmarks.sweep STORE --label COLUMN

Both fit every layer for five seeds and seven values of C, on the same number of rows. The script gets warm starts and
one process for each core, and is timed on every `--every`th layer, without its start-up. It calibrates nothing.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import pyarrow.parquet as pq
import zarr
from joblib import Parallel, delayed

import probestore as ps
from benchmarks.common import report_results
from probestore.training.selection import C_GRID
from testing.logistic_reference import fit_scikit_learn_path


def fit_layer_with_scikit_learn(
    location: str, layer_index: int, labels: np.ndarray, train_row_count: int
) -> list[float]:
    root, states, rows = zarr.open_group(location, mode="r"), [], []
    plan = root[root["batch-000000"].attrs["arrays"]["plan"]["path"]][:]
    for part in np.unique(plan[:, 0]):
        part_rows = np.flatnonzero(plan[:, 0] == part)
        states.append(root[root[f"part-{part:06d}"].attrs["arrays"]["last"]["path"]][layer_index][plan[part_rows, 1]])
        rows.append(part_rows)
    x, y = (np.concatenate(states).astype(np.uint32) << 16).view(np.float32), labels[np.concatenate(rows)]
    accuracies = []
    for seed in range(5):
        fit_rows, held_out_rows = np.split(
            np.random.default_rng(seed).permutation(len(x))[: 2 * train_row_count], [train_row_count]
        )
        for probe in fit_scikit_learn_path(x[fit_rows], y[fit_rows], C_GRID, warm_start=True):
            accuracies.append(np.mean(np.array(probe.classes)[probe.decide(x[held_out_rows])[0]] == y[held_out_rows]))
    return accuracies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", help="a bfloat16 store from one harvest")
    parser.add_argument("--label", default="label")
    parser.add_argument("--every", type=int, default=1)
    arguments = parser.parse_args()
    store = ps.open(arguments.store)
    with tempfile.TemporaryDirectory() as output_directory:
        start_time = time.perf_counter()
        command = ["sweep", arguments.store, "--label", arguments.label, "--out", output_directory]
        subprocess.run([sys.executable, "-m", "probestore", *command], check=True, capture_output=True)
        probestore_seconds, train_row_count = (
            time.perf_counter() - start_time,
            pq.read_table(f"{output_directory}/table.parquet")["train_rows"][0].as_py(),
        )
    labels, layer_indices = (
        np.array(store.inputs[arguments.label].to_pylist()),
        range(0, len(store.layers), arguments.every),
    )
    with Parallel(os.cpu_count()) as pool:
        pool(delayed(fit_layer_with_scikit_learn)(arguments.store, 0, labels, 100) for _ in range(os.cpu_count() or 1))
        start_time = time.perf_counter()
        pool(
            delayed(fit_layer_with_scikit_learn)(arguments.store, layer_index, labels, train_row_count)
            for layer_index in layer_indices
        )
        script_seconds = (time.perf_counter() - start_time) * len(store.layers) / len(layer_indices)
    workload = f"{len(store.layers)} layers, {train_row_count:,} x {store.width:,} to fit, {len(set(labels))} classes"
    report_results(
        "sweep",
        [
            {
                "work": workload,
                "probestore s": probestore_seconds,
                "script s": script_seconds,
                "ratio": script_seconds / probestore_seconds,
            }
        ],
    )


if __name__ == "__main__":
    main()
