"""Run the suites of suites.toml. Each run and each trial of a sweep is cached, so submit it again to resume.

    ray job submit --working-dir jobs -- python paper.py paper /shared/data /shared/out --address auto --accelerator A40
    python jobs/paper.py small DATA_DIRECTORY out --suites figure-4 --numbers docs/results

A run gives the certified metrics, on traffic as it comes. The sweeps give the paper's: its filtered rows, five seeds.
"""

import argparse
import json
import sys
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from hashlib import sha256
from itertools import product
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

import probestore as ps
from probestore.data import load_recipe
from probestore.recipes.schema import Recipe
from probestore.report.sweep_figures import draw_sweep_figures

JOBS_DIRECTORY = Path(__file__).parent
SUITES = tomllib.loads((JOBS_DIRECTORY / "suites.toml").read_text())
METRIC_KEYS = ("recipe", "action", "model", "compute_dtype", "layer", "C", "rows", "certificate", "test")


@dataclass(frozen=True)
class Run:
    model: str
    recipe: Recipe
    dataset: str
    options: dict[str, Any]

    @property
    def name(self) -> str:
        return f"{Path(self.model).name}/{self.recipe.name}.{self.dataset}"


def get_suite(setting: str, name: str) -> dict[str, Any]:
    suite = SUITES["suites"][name]
    return SUITES["settings"][setting] | suite | suite.get(setting, {})


def get_family(dataset: str) -> dict[str, Any]:
    return SUITES["families"][dataset.partition("-")[0]]


def iterate_runs(suite: dict[str, Any]) -> Iterator[Run]:
    datasets = [name for name in suite["datasets"] if any(fnmatch(name, pattern) for pattern in suite["data"])]
    for model, dataset in product(suite["models"], datasets):
        family = get_family(dataset)
        options = {"limit": suite["limit"], "tokens": "last", "checkpoints": suite.get("checkpoints", ())}
        for name in suite.get("recipes") or [family["recipe"]]:
            recipe = load_recipe(JOBS_DIRECTORY / name if name.endswith(".toml") else name, family.get("changes"))
            run = Run(model, recipe, dataset, options | {"direct_baseline": name.startswith("cot-")})
            for pattern, overrides in suite["options"].items():
                run.options.update(overrides if fnmatch(run.name, pattern) else {})
            yield run


def extract_metrics(results: dict[str, Any]) -> dict[str, Any]:
    """The metrics of a run, without any row's text."""
    single_exit = next(row for row in results["layers"] if row["layer"] == results["layer"])
    counts = {name: value for name, value in results["completions"].items() if not name.endswith("_examples")}
    return {name: results[name] for name in METRIC_KEYS} | {"single_look": single_exit, "completions": counts}


def execute_run(
    run: Run, data_directory: Path, output_directory: Path, metrics_directory: Path, cluster_options: dict[str, Any]
) -> None:
    """Several suites share a run, so one that was finished with these settings is not fitted again."""
    run_directory, metrics_path, path = (
        output_directory / run.name,
        metrics_directory / f"{run.name}.json",
        data_directory / f"{run.dataset}.jsonl",
    )
    settings = json.dumps([run.recipe.model_dump(mode="json"), run.options, sha256(path.read_bytes()).hexdigest()])
    if not (marker_path := run_directory / "finished-with.json").exists() or marker_path.read_text() != settings:
        print(run.name, flush=True)
        ps.run(run.recipe, path, run.model, run_directory, **run.options, **cluster_options)
        marker_path.write_text(settings)
    metrics_path.parent.mkdir(parents=True, exist_ok=True)
    metrics_path.write_text(
        json.dumps(extract_metrics(json.loads((run_directory / "results.json").read_text()))) + "\n"
    )


def execute_suite(
    name: str, suite: dict[str, Any], runs: list[Run], output_directory: Path, metrics_directory: Path, **options: Any
) -> None:
    """Each run has a table of its own, so that finishing the other runs later, or elsewhere, replaces nothing."""
    options |= {"layer": suite.get("layer"), "text_models": suite.get("text_models", ())}
    sources = [output_directory / run.name for run in runs]
    table = ps.sweep(sources, over=suite["over"], out=output_directory / name, test=True, protocol="paper", **options)
    table = pa.table(
        [pc.round(column, 4) if pa.types.is_floating(column.type) else column for column in table.columns],
        table.column_names,
    )
    for run, source in zip(runs, sources, strict=True):
        run_table = table.filter((pc.field("data") == source.name) & (pc.field("model") == run.model))
        pyarrow.csv.write_csv(run_table, metrics_directory / f"{run.name}.{name}.csv")
    rows = [
        row
        for path in sorted(metrics_directory.glob(f"*/*.{name}.csv"))
        for row in pyarrow.csv.read_csv(path).to_pylist()
    ]
    for title, figure in draw_sweep_figures(rows).items():
        (metrics_directory / f"{name}.{title}.svg").write_text(figure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("setting", choices=SUITES["settings"])
    parser.add_argument("data", type=Path, help="a directory of FAMILY-NAME.jsonl files")
    parser.add_argument("out", type=Path, help="a directory that every node sees, for stores, guards and reports")
    parser.add_argument("--suites", nargs="+", choices=SUITES["suites"], default=list(SUITES["suites"]))
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns over MODEL/RECIPE.DATASET")
    parser.add_argument("--numbers", type=Path, help="for the metrics alone; by default OUT/numbers")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--address")
    parser.add_argument("--accelerator")
    parser.add_argument("--gpus-per-worker", type=int)
    arguments = parser.parse_args()
    cluster_options = {
        name: getattr(arguments, name) for name in ("workers", "address", "accelerator", "gpus_per_worker")
    }
    metrics_directory = arguments.numbers or arguments.out / "numbers"
    suites = {name: get_suite(arguments.setting, name) for name in arguments.suites}
    runs_by_suite = {
        name: [run for run in iterate_runs(suite) if any(fnmatch(run.name, pattern) for pattern in arguments.only)]
        for name, suite in suites.items()
    }
    for dataset in (run.dataset for runs in runs_by_suite.values() for run in runs):
        if not (path := arguments.data / f"{dataset}.jsonl").exists():
            columns = ", ".join(get_family(dataset)["columns"])
            raise ps.ProbestoreError(f"{path} is missing: it needs the columns {columns}")
    if not any(runs_by_suite.values()):
        raise ps.ProbestoreError(f"no run of these suites matches {' or '.join(arguments.only)}")
    for name, runs in runs_by_suite.items():
        for run in runs:
            execute_run(run, arguments.data, arguments.out, metrics_directory, cluster_options)
        if runs:
            execute_suite(
                name, suites[name], runs, arguments.out, metrics_directory, seeds=arguments.seeds, **cluster_options
            )


if __name__ == "__main__":
    try:
        main()
    except ps.ProbestoreError as error:
        sys.exit(f"error: {error}")
