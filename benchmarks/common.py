"""Timing and reporting shared by every benchmark."""

import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table

RESULTS_DIRECTORY = Path("build/benchmarks")


def measure_min_seconds(function: Callable[[], object], repeats: int = 3, warm_up: bool = True) -> float:
    """The shortest of several runs: noise only ever adds time."""
    if warm_up:
        function()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def describe_machine() -> dict[str, Any]:
    return {
        "cpu": torch.cpu.get_capabilities().get("cpu_name") if hasattr(torch.cpu, "get_capabilities") else None,
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "torch": torch.__version__,
    }


def report_results(name: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """Print the rows as a Markdown table, and save them with the hardware as build/benchmarks/NAME.json."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    table = Table(*columns, box=box.MARKDOWN)
    for row in rows:
        cells = (row.get(column, "") for column in columns)
        table.add_row(*(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells))
    console = Console(width=200, markup=False)
    console.print(f"{name}: {describe_machine()}", table)
    RESULTS_DIRECTORY.mkdir(parents=True, exist_ok=True)
    (RESULTS_DIRECTORY / f"{name}.json").write_text(
        json.dumps({"machine": describe_machine(), "rows": list(rows)}, indent=1)
    )
