"""Print the tables of docs/results.md from the metrics that paper.py saved: `python jobs/paper_tables.py DIRECTORY`."""

import csv
import json
import sys
from pathlib import Path
from statistics import mean
from typing import Any

MAX_MAJORITY_FRACTION = 0.8
Run = dict[str, Any]


def format_percent(fraction: float | str | None, digits: int = 0) -> str:
    return "" if fraction in (None, "") else f"{100 * float(fraction):.{digits}f}"


def print_table(header: str, rows: list[list[Any]]) -> None:
    print(f"| {header} |\n|{'---|' * (header.count('|') + 1)}")
    print(*(f"| {' | '.join(map(str, row))} |" for row in rows), "", sep="\n")


def load_run(path: Path) -> Run:
    run = json.loads(path.read_text())
    counts = run["completions"]["classes"].values()
    run["majority_fraction"] = max(counts) / (sum(counts) + run["completions"]["unparsed"])
    run["size"] = path.parent.name.split("-")[1]
    recipe, dataset = path.stem.split(".")
    run["name"] = f"{recipe}, {dataset.partition('-')[2]}, {run['size']}"
    run["suites"] = {
        csv_path.suffixes[-2][1:]: list(csv.DictReader(csv_path.read_text().splitlines()))
        for csv_path in path.parent.glob(f"{path.stem}.*.csv")
    }
    # The text classifier is slow, so its suite may have fewer seeds than the others.
    trials = [row for suite, rows in run["suites"].items() if suite != "text-classifier" for row in rows]
    return run | {"methods": {row["method"]: row for row in trials if row["sweep"] == "baselines"}}


def format_paper_metrics(run: Run, *names: str) -> list[str]:
    return [format_percent(run["methods"].get("linear", {}).get(f"empirical_{name}"), 1) for name in names]


def print_early_exit_table(runs: list[Run]) -> None:
    rows = []
    for run in runs:
        single_exit = run["single_look"]
        certified = [
            format_percent(single_exit[name], 1)
            for name in ("coverage", "consistency", "cost_reduction", "accuracy_loss")
        ]
        paper = format_paper_metrics(run, "consistency", "cost_reduction", "accuracy_loss")
        rows.append([run["name"], format_percent(run["majority_fraction"]), run["test"]["rows"], *certified, *paper])
    paper_names = "Paper's protocol: consistency | Passes saved | Accuracy loss"
    print_table(
        f"Run | Commonest | Test rows | Coverage | Consistency | Passes saved | Accuracy loss | {paper_names}", rows
    )
    balanced_runs = [
        run for run in runs if run["majority_fraction"] < MAX_MAJORITY_FRACTION and run["recipe"].startswith("cot-")
    ]
    for size in sorted({run["size"] for run in balanced_runs}):
        runs_of_size = [run for run in balanced_runs if run["size"] == size]
        for policy, key in ("one look", "single_look"), ("the guard", "test"):
            cost_reduction, accuracy_loss = (
                mean(run[key][name] for run in runs_of_size) for name in ("cost_reduction", "accuracy_loss")
            )
            print(
                f"{size}, {len(runs_of_size)} runs under {MAX_MAJORITY_FRACTION:.0%}, "
                f"{policy}: {cost_reduction:.1%} saved, {accuracy_loss:.2%} lost\n"
            )


def print_alarm_table(runs: list[Run]) -> None:
    names = ("coverage", "consistency", "failure_rate_before", "failure_rate_after", "benign_blocked")
    rows = [
        [
            *(run["name"], run["test"]["rows"], *(format_percent(run["test"][name], 1) for name in names)),
            *format_paper_metrics(run, "coverage", "consistency"),
        ]
        for run in runs
    ]
    metric_headers = "Acts on | Precision | Failures before | After | Benign stopped"
    print_table(f"Run | Test rows | {metric_headers} | Paper's protocol: coverage | Consistency", rows)


def print_baseline_table(runs: list[Run]) -> None:
    methods = ("linear", "direct answer", "bag of words", "majority", "shuffled labels", "random")
    rows = [
        [run["name"], *(format_percent(run["methods"].get(method, {}).get("consistency")) for method in methods)]
        for run in runs
        if run["methods"]
    ]
    print_table("Run | Probe | Direct answer | Bag of words | Majority | Shuffled labels | Random", rows)


def print_suite_table(runs: list[Run], suite: str, header: str, *columns: str) -> None:
    rows = [
        [run["name"], row["method"], *(format_percent(row[column], 1) for column in columns)]
        for run in runs
        for row in run["suites"].get(suite, [])
    ]
    print_table(f"Run | Method | {header}", rows)


def print_multi_exit_table(runs: list[Run]) -> None:
    rows = []
    for run in runs:
        test = run["test"]
        exits = ", ".join(f"{exit_point['after']}: {exit_point['consistency']['rows']}" for exit_point in test["exits"])
        by_class = ", ".join(
            f"{name} {format_percent(estimate['value'])} ({estimate['rows']})"
            for name, estimate in test["consistency_by_class"].items()
        )
        metrics = run["single_look"]["cost_reduction"], test["cost_reduction"], test["consistency"]
        rows.append([run["name"], *(format_percent(value, 1) for value in metrics), exits, by_class])
    print_table("Run | One look saves | The guard saves | Its consistency | Exits, by token | By class (rows)", rows)


if __name__ == "__main__":
    all_runs = [load_run(path) for path in sorted(Path(sys.argv[1]).glob("*/*.json"))]
    print_early_exit_table([run for run in all_runs if run["action"]["kind"] == "answer"])
    print_alarm_table([run for run in all_runs if run["action"]["kind"] != "answer"])
    print_baseline_table(all_runs)
    print_suite_table(
        all_runs, "text-classifier", "Consistency | Certified coverage", "consistency", "certified_coverage"
    )
    print_suite_table(all_runs, "correctness", "Consistency", "consistency")
    transfer_metrics = ("certified_consistency", "certified_cost_reduction", "certified_accuracy_loss")
    print_suite_table(all_runs, "figure-4-transfer", "Consistency | Passes saved | Accuracy loss", *transfer_metrics)
    print_multi_exit_table(all_runs)
