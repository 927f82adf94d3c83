"""Runs a sweep's trials, and writes their rows as one table."""

import io
from collections.abc import Sequence
from contextlib import closing
from operator import methodcaller
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from probestore.cluster import Cluster
from probestore.files import write_atomically
from probestore.progress import show_progress
from probestore.sweeps.cache import get_cache_path, read_cached_rows, write_cached_rows
from probestore.sweeps.trials import Trial


def run_trials(trials: Sequence[Trial], cluster: Cluster, device: str, cache_directory: Path | None) -> pa.Table:
    """Run the trials that `cache_directory` lacks, and return the rows of all of them in order."""
    cache_paths = [get_cache_path(cache_directory, trial) if cache_directory else None for trial in trials]
    rows_by_trial = {
        index: rows for index, path in enumerate(cache_paths) if path and (rows := read_cached_rows(path)) is not None
    }
    pending_indices = [index for index in range(len(trials)) if index not in rows_by_trial]
    pending_trials = [trials[index] for index in pending_indices]
    with (
        show_progress("Sweeping", len(trials), "cells", len(rows_by_trial)) as advance,
        closing(cluster.map_unordered(methodcaller("run", device), pending_trials)) as results,
    ):
        for task_index, rows in results:
            index = pending_indices[task_index]
            rows_by_trial[index] = rows
            if path := cache_paths[index]:
                write_cached_rows(path, rows)
            advance(1)
    return _build_table([row for index in range(len(trials)) for row in rows_by_trial[index]])


def save_table(table: pa.Table, directory: Path) -> None:
    pq.write_table(table, buffer := io.BytesIO())
    write_atomically(directory / "table.parquet", buffer.getvalue())
    # A spreadsheet evaluates a cell that begins like a formula, and names come from users' files.
    columns = [
        pc.replace_substring_regex(column, r"^([=+\-@\t\r])", r"'\1") if column.type == pa.string() else column
        for column in table.columns
    ]
    pyarrow.csv.write_csv(pa.table(columns, table.column_names), buffer := io.BytesIO())
    write_atomically(directory / "table.csv", buffer.getvalue())


def _build_table(rows: list[dict[str, Any]]) -> pa.Table:
    columns = {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}
    if "embed" in columns.get("layer", ()):
        columns["layer"] = [None if layer is None else str(layer) for layer in columns["layer"]]
    return pa.table(columns)
