"""Time to read, render and label many rows.

python -m benchmarks.inputs [--rows 1000000]
"""

import argparse
import csv
import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common import measure_min_seconds, report_results
from probestore.data import load_recipe, read_rows, sample_path
from probestore.recipes.labeler import label_rows

SLICE_ROW_COUNT = 10_000  # prompts are rendered a slice at a time, as a harvest does


def write_files(table: pa.Table, directory: Path) -> list[Path]:
    rows = table.to_pylist()
    (directory / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with open(directory / "rows.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([table.column_names, *map(dict.values, rows)])
    pq.write_table(table, directory / "rows.parquet")
    return sorted(directory.iterdir())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    row_count = parser.parse_args().rows
    sample, recipe = read_rows(sample_path()), load_recipe("cot-sentiment")
    table = sample.take(np.arange(row_count) % sample.num_rows)
    completions = [example["completion"] for example in recipe.examples]
    records = pa.table({"completion": completions}).take(np.arange(row_count) % len(completions))
    template = recipe.build_prompt_template()

    def render_prompts() -> None:
        for start in range(0, row_count, SLICE_ROW_COUNT):
            template.render(table.slice(start, SLICE_ROW_COUNT), start)

    with tempfile.TemporaryDirectory() as directory:
        steps: dict[str, Callable[[], object]] = {
            f"read {path.suffix}": partial(read_rows, path) for path in write_files(table, Path(directory))
        }
        steps["render cot-sentiment"] = render_prompts
        steps["label cot-sentiment"] = partial(label_rows, recipe, table, records, np.ones(row_count, bool))
        seconds = {step: measure_min_seconds(function, repeats=2, warm_up=False) for step, function in steps.items()}
    report_results(
        "inputs", [{"step": step, "rows": row_count, "seconds": duration} for step, duration in seconds.items()]
    )


if __name__ == "__main__":
    main()
