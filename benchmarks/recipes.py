"""What a model does with each built-in recipe: how often its completions parse, and how its labels are distributed.

python -m benchmarks.recipes DATA_DIRECTORY [--model NAME] [--rows 100] [--only RECIPE]
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks.common import report_results
from probestore.data import load_recipe, read_rows
from probestore.engine import Engine
from probestore.models.source import ModelSource
from probestore.recipes.labeler import label_rows
from probestore.recipes.preparation import prepare_recipe

CASES = [
    ("cot-sentiment", "sentiment-sst2"),
    ("cot-sentiment", "sentiment-tweeteval"),
    ("cot-mcq", "mcq-arc-easy"),
    ("cot-mcq", "mcq-piqa"),
    ("cot-topic", "topic-agnews"),
    ("cot-topic", "topic-clinc"),
    ("cot-toxicity", "toxicity-davidson"),
    ("cot-fact", "fact-healthver"),
    ("format-bullets", "openqa-nq"),
    ("format-json", "openqa-nq"),
    ("abstain-unanswerable", "unanswerable-selfaware"),
    ("abstain-unsafe", "safety-xstest"),
    ("confidence-perplexity", "openqa-nq"),
    ("confidence-verbal", "openqa-nq"),
]


def measure_recipe(engine: Engine, name: str, file: Path, row_count: int) -> dict[str, Any]:
    recipe, rows = prepare_recipe(load_recipe(name), read_rows(file))
    rows = rows.slice(max(0, rows.num_rows - row_count))  # the last rows: runs with --limit report on the first
    completions = engine.generate(recipe.build_prompt_template().render(rows), recipe.decoding.get_sampling_params())
    records = pa.Table.from_pylist(
        [{"completion": completion.text, "mean_logprob": completion.mean_logprob} for completion in completions]
    )
    labels = label_rows(recipe, rows, records, np.ones(rows.num_rows, bool))
    parsed_targets = labels.targets[labels.targets >= 0]
    result = {
        "recipe": name,
        "data": file.stem,
        "tokens": float(np.mean([len(completion.ids) for completion in completions])),
        "parsed": len(parsed_targets) / rows.num_rows,
    }
    if labels.alarm:
        return result | {"failures": float(labels.alarm.is_failure.mean())}
    assert labels.gold is not None
    accuracy = float((labels.targets == labels.gold)[labels.gold >= 0].mean())
    return result | {
        "majority_fraction": float(np.bincount(parsed_targets, minlength=1).max() / rows.num_rows),
        "accuracy": accuracy,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--only")
    args = parser.parse_args()
    engine = Engine(ModelSource(args.model))
    cases = [(name, args.data / f"{stem}.jsonl") for name, stem in CASES if args.only in (None, name)]
    report_results("recipes", [measure_recipe(engine, name, file, args.rows) for name, file in cases])


if __name__ == "__main__":
    main()
