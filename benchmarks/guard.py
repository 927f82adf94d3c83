"""The live guard of a finished run, on its test rows: agreement with the stored evaluation, and wall time."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import probestore as ps
from benchmarks.common import report_results
from probestore.training.splits import Splits


def measure_time_ratio(first: Callable[[], object], second: Callable[[], object]) -> float:
    start = time.perf_counter()
    first()
    middle = time.perf_counter()
    second()
    return (middle - start) / (time.perf_counter() - middle)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the directory of a run without checkpoints or a split column")
    parser.add_argument("--single-rows", type=int, default=24)
    options = parser.parse_args()
    guard, store = ps.Guard.load(options.out / "guard"), ps.open(options.out / "store.zarr")
    saved, engine = guard.saved, guard.engine
    splits = Splits.from_rows(store.inputs, store.prompt_hashes, saved.provenance.seed, saved.provenance.group_column)
    test_rows = splits.sample_one_per_group(splits.get_mask("test"))
    rows, template = store.inputs.take(test_rows).to_pylist(), saved.recipe.build_prompt_template()

    def generate_unguarded(batch: list[dict[str, Any]]) -> None:
        engine.complete(
            engine.prompt_tokenizer.encode(template.render(batch)),
            saved.recipe.decoding.get_sampling_params(),
            saved.model.prefix,
        )

    stored, live = guard.decide(store.last(guard.layer, test_rows)), guard.generate(rows)
    single_decisions = [guard.check([row])[0] for row in rows]
    texts = store.records["completion"].take(test_rows).to_pylist()
    metrics: dict[str, float] = {"test rows": len(rows), "deferred": sum(not result.exited for result in live)}
    for name, decisions in (("in a batch", live), ("one at a time", single_decisions)):
        pairs = list(zip(decisions, stored, strict=True))
        metrics[f"decisions that differ, {name}"] = sum(actual.exited != expected.exited for actual, expected in pairs)
        metrics[f"largest change of score, {name}"] = max(
            abs(actual.score - expected.score) for actual, expected in pairs
        )
    metrics["deferred texts that differ"] = sum(
        not result.exited and result.text != text for result, text in zip(live, texts, strict=True)
    )

    reported = json.loads((options.out / "results.json").read_text())["test"]
    metrics["forward passes saved"] = reported["cost_reduction"]
    metrics["token computations saved"] = reported["token_reduction"]
    metrics["wall time saved, in a batch"] = 1 - measure_time_ratio(
        lambda: guard.generate(rows), lambda: generate_unguarded(rows)
    )
    single_rows = [[row] for row in rows[: options.single_rows]]
    ratio = measure_time_ratio(
        lambda: list(map(guard.generate, single_rows)), lambda: list(map(generate_unguarded, single_rows))
    )
    metrics[f"wall time saved, the first {len(single_rows)} one at a time"] = 1 - ratio

    deferring_certificate = replace(saved.certificate, threshold=1e30)
    for decode_steps in ((0,), (0, 4, 8, 16, 32)):
        exit_heads = tuple(replace(saved.exit_heads[0], decode_step=decode_step) for decode_step in decode_steps)
        generate_deferred = ps.Guard(
            replace(saved, certificate=deferring_certificate, exit_heads=exit_heads), engine
        ).generate
        generate_deferred(rows[:1])
        for name, batches in (("one at a time", single_rows), ("in batches of 16", [rows[:16]] * 5)):
            ratios = [
                measure_time_ratio(partial(generate_deferred, batch), partial(generate_unguarded, batch))
                for batch in batches
            ]
            metrics[f"extra time when deferred, {len(decode_steps)} exits, {name} (median)"] = (
                statistics.median(ratios) - 1
            )
    report_results(f"guard-{engine.dtype}", [{"figure": name, "value": value} for name, value in metrics.items()])


if __name__ == "__main__":
    main()
