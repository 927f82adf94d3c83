"""The files in the output directory of a run or a sweep, and the order in which they are replaced.

Outputs that describe the previous result are deleted before the first new one is written. A process that is killed
therefore leaves a subset of one result's files, never files of two results.
"""

import json
from pathlib import Path
from typing import Any

import pyarrow as pa

from probestore.files import (
    check_output_directory,
    check_overwritable,
    create_output_directory,
    delete_files,
    lock_directory,
    write_atomically,
)
from probestore.guard import GuardArtifact
from probestore.guard.artifact import check_guard_directory
from probestore.report import REPORT_MARKER, is_figure_name, render_examples, render_report, render_sweep
from probestore.sweeps import SweepDataset, save_table
from probestore.sweeps.labels_file import write_labels_file
from probestore.training.results import RESULTS_FORMAT, RunResults

LABELS_FILE = Path("analysis", "labels.parquet")
_RUN_FILE_MARKERS = {"results.json": RESULTS_FORMAT, "report.html": REPORT_MARKER, "examples.html": REPORT_MARKER}


def check_run_directory(directory: Path) -> None:
    """Raise if a run would overwrite or delete a file that probestore did not write."""
    for name, marker in _RUN_FILE_MARKERS.items():
        check_overwritable(directory / name, marker)
    check_guard_directory(directory / "guard")
    check_output_directory(directory / "analysis")


def publish_guard(directory: Path, guard: GuardArtifact, dataset: SweepDataset) -> None:
    """Replace the previous run's outputs by `guard` and the splits in `dataset`. The caller locks `directory`."""
    check_run_directory(directory)
    previous_paths = [*(directory / name for name in _RUN_FILE_MARKERS), directory / LABELS_FILE]
    delete_files(previous_paths + _find_figures(directory / "analysis"))
    guard.save(directory / "guard")
    create_output_directory(directory / "analysis")
    write_labels_file(directory / LABELS_FILE, dataset)


def publish_report(directory: Path, results: RunResults, examples: dict[str, Any]) -> None:
    """results.json is written last, so a directory that has it is complete."""
    page, figures = render_report(results)
    for name, figure in figures.items():
        write_atomically(directory / "analysis" / f"{name}.svg", figure.encode())
    write_atomically(directory / "examples.html", render_examples(results, examples).encode())
    write_atomically(directory / "report.html", page.encode())
    write_atomically(directory / "results.json", json.dumps(results, indent=1, allow_nan=False).encode())


def publish_sweep(directory: Path, table: pa.Table, on_test_rows: bool) -> None:
    """Replace the previous sweep's tables, figures and page."""
    files = render_sweep(table.to_pylist(), on_test_rows)
    with lock_directory(directory):
        previous_paths = [directory / name for name in ("report.html", "table.csv", "table.parquet")]
        delete_files(previous_paths + _find_figures(directory / "figures"))
        save_table(table, directory)
        for name, text in files.items():
            write_atomically(directory / name, text.encode())


def _find_figures(directory: Path) -> list[Path]:
    return [path for path in directory.glob("*.svg") if is_figure_name(path.stem)]
