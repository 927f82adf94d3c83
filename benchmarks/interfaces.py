"""Every command and public function, on few rows and on many. The model is tiny, so that overheads dominate.

python -m benchmarks.interfaces [--rows 20 20000]

The rows are in three scripts, one in a hundred is an article of 3,000 tokens, and there are up to 30 classes.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import probestore as ps
from benchmarks.common import measure_min_seconds, report_results
from testing.tiny_models import save_tiny_model

RECIPE = """
template = "A fixed opening. {{ text }}"
decoding.max_new_tokens = 4
behavior = { kind = "column", column = "label" }
"""
CLASS_SUFFIXES = "abcdefghijklmnopqrstuvwxyz0123"


def write_rows(path: Path, row_count: int, seed: int) -> None:
    rng, scripts = np.random.default_rng(seed), ["абвгде ", "東京大阪の", "abcdef ,"]
    with path.open("w") as lines:
        for row in range(row_count):
            label = CLASS_SUFFIXES[row % min(len(CLASS_SUFFIXES), row_count // 5)]
            text = "".join(rng.choice(list(scripts[row % 3]), 1000 if row % 100 == 99 else 20))
            print(json.dumps({"text": f"{text} {label}", "label": label}), path=lines)


def build_command_calls(directory: Path, model: str) -> dict[str, Callable[[], object]]:
    harvest, run = f"harvest rows.jsonl --model {model} --out s", f"run recipe.toml rows.jsonl --model {model} --out o"
    lines = {
        "--help": "--help",
        "harvest": harvest,
        "harvest, finished": harvest,
        "info": "info s",
        "verify": "verify s",
        "run": run,
        "run, finished": run,
        "generate": "generate o/guard new.jsonl",
        "evaluate": "evaluate o/guard new.jsonl",
        "calibrate": "calibrate o/guard new.jsonl --out g",
        "sweep": "sweep o --seeds 2 --over target",
    }
    python = {"import": ["-c", "import probestore"]} | {
        name: ["-m", "probestore", *line.split()] for name, line in lines.items()
    }
    run_captured = partial(subprocess.run, cwd=directory, check=True, capture_output=True)
    return {name: partial(run_captured, [sys.executable, *arguments]) for name, arguments in python.items()}


def build_function_calls(directory: Path) -> dict[str, Callable[[], object]]:
    store, guard = ps.open(directory / "s"), ps.Guard.load(directory / "o/guard")
    rng, states, labels = np.random.default_rng(0), store.last(1), store.inputs["label"].to_numpy()
    scores, probabilities = rng.random(len(store)), rng.dirichlet(np.ones(30), len(store))
    correct = rng.random(len(store)) < scores**0.2
    return {
        "ps.open": lambda: ps.open(directory / "s"),
        "store.last": lambda: ps.open(directory / "s").last(1),
        "store.mean": lambda: store.mean(1),
        "store.activations": lambda: store.activations(len(store) - 1, 1),
        "store.records": lambda: ps.open(directory / "s").records,
        "store.score, all tokens": lambda: store.score(np.ones((8, store.width)), np.zeros(8), 1, tokens="all"),
        "store.token_batches": lambda: sum(map(len, store.token_batches(1))),
        "ps.fit_probes": lambda: ps.fit_probes(states, labels, 0.01),
        "ps.calibrate": lambda: ps.calibrate(scores, correct),
        "ps.calibrate_recall": lambda: ps.calibrate_recall(scores, correct),
        "ps.prediction_sets": lambda: ps.prediction_sets(probabilities, probabilities.argmax(1), probabilities, 0.1),
        "guard.decide": lambda: guard.decide(states),
        "guard.check": lambda: guard.check(directory / "new.jsonl"),
    }


def measure_calls(row_count: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "recipe.toml").write_text(RECIPE)
        write_rows(directory / "rows.jsonl", row_count, 0)
        write_rows(directory / "new.jsonl", row_count, 1)
        steps = build_command_calls(directory, save_tiny_model(directory / "model"))
        seconds = {step: measure_min_seconds(call, 1, warm_up=False) for step, call in steps.items()}
        return seconds | {
            step: measure_min_seconds(call, 1, warm_up=False) for step, call in build_function_calls(directory).items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[20, 20_000])
    seconds_by_size = {f"{row_count:,} rows, s": measure_calls(row_count) for row_count in parser.parse_args().rows}
    steps = next(iter(seconds_by_size.values()))
    report_results(
        "interfaces",
        [{"call": step} | {size: times[step] for size, times in seconds_by_size.items()} for step in steps],
    )


if __name__ == "__main__":
    main()
