"""Greedy generation against transformers. Baselines only generate; few-shot, probestore also harvests to disk."""

import argparse
import re
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

import probestore as ps
from benchmarks.common import measure_min_seconds, report_results
from benchmarks.workloads import Workload, create_parser, load_engine
from probestore.engine import Engine, SamplingParams


def generate(engine: Engine, workload: Workload, batch_size: int, **options: Any) -> None:
    """Length-sorted batches, padded on the left. Each row stops at the same pattern as probestore's."""
    tokenizer, stop = engine.prompt_tokenizer.tokenizer, re.compile(workload.params.stop or "$^")
    rows = sorted((item.tolist() for item in workload.ids), key=len)
    for first in range(0, len(rows), batch_size):
        inputs = tokenizer.pad(
            {"input_ids": rows[first : first + batch_size]}, padding_side="left", return_tensors="pt"
        )

        def has_stopped(
            ids: torch.Tensor, *_: Any, start: int = inputs["input_ids"].shape[1], **__: Any
        ) -> torch.Tensor:
            texts = engine.prompt_tokenizer.backend.decode_batch(ids[:, start:].tolist())
            return torch.tensor([stop.search(text) is not None for text in texts])

        limit = workload.params.max_new_tokens
        engine.model.generate(
            **inputs, do_sample=False, max_new_tokens=limit, stopping_criteria=[has_stopped], **options
        )


def run_generate_batch(engine: Engine, workload: Workload, lengths: list[int]) -> None:
    """It takes no stop pattern, so it is told the mean length of the outputs beforehand."""
    settings = GenerationConfig(max_new_tokens=round(sum(lengths) / len(lengths)), do_sample=False, eos_token_id=-1)
    tokens = workload.tokens + sum(lengths)
    batching = ContinuousBatchingConfig(page_size=32, num_blocks=tokens // 32 + 2 * len(lengths), max_batch_tokens=512)
    rows = [item.tolist() for item in workload.ids]
    outputs = engine.model.generate_batch(rows, settings, continuous_batching_config=batching, progress_bar=False)
    assert sum(len(item.generated_tokens) for item in outputs.values()) == settings.max_new_tokens * len(rows)


def time_route(route: str, workload: Workload, run: Callable[[Workload], object], repeats: int = 1) -> dict[str, Any]:
    seconds = measure_min_seconds(lambda: run(workload), repeats, warm_up=False)
    return {"route": route, "rows timed": len(workload.ids), "prompts/s": len(workload.ids) / seconds}


def time_batched_generate(engine: Engine, workload: Workload, options: argparse.Namespace) -> list[dict[str, Any]]:
    """Neighbours in length from the middle of the rows: as little padding as in a large sorted file."""
    rows = []
    for batch_size in options.batches:
        count = min(max(batch_size, options.peer_rows), len(workload.ids))
        middle = sorted(workload.ids, key=len)[(len(workload.ids) - count) // 2 :][:count]
        sample = Workload([], middle, workload.params)
        rows.append(
            time_route(
                f"generate, batch {batch_size}",
                sample,
                lambda timed_workload, batch_size=batch_size: generate(engine, timed_workload, batch_size),
            )
        )
    return rows


def measure_few_shot(engine: Engine, options: argparse.Namespace) -> list[dict[str, Any]]:
    workload = Workload.few_shot(engine, options.recipe, options.data / options.file, options.rows)
    params = workload.params
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        store = ps.harvest(workload.prompts, engine, directory, max_new_tokens=params.max_new_tokens, stop=params.stop)
        seconds = time.perf_counter() - start
        lengths = [len(ids) for ids in store.records["completion_ids"].to_pylist()]
    print(f"{workload.describe()}, {sum(lengths) / len(lengths):.0f} generated")
    rows = [{"route": "probestore", "rows timed": len(lengths), "prompts/s": len(lengths) / seconds}]
    states = {"output_hidden_states": True, "return_dict_in_generate": True}
    rows += [
        time_route(
            "the paper's loop (batch 1)",
            workload.sample(8),
            lambda timed_workload: generate(engine, timed_workload, 1, **states),
        )
    ]
    rows += time_batched_generate(engine, workload, options)
    sample = workload.sample(options.continuous_rows)
    return [
        *rows,
        time_route(
            "generate_batch",
            sample,
            lambda timed_workload: run_generate_batch(engine, timed_workload, lengths[: len(timed_workload.ids)]),
        ),
    ]


def measure_with_loading(engine: Engine, options: argparse.Namespace) -> list[dict[str, Any]]:
    """The few-shot case from the model's name, with both sides timed on every row."""
    workload = Workload.few_shot(engine, options.recipe, options.data / options.file, options.rows)

    def harvest(_: Workload) -> None:
        settings = {"max_new_tokens": workload.params.max_new_tokens, "stop": workload.params.stop}
        with tempfile.TemporaryDirectory() as directory:
            ps.harvest(workload.prompts, options.model, directory, compute_dtype=engine.dtype, workers=1, **settings)

    def load_and_generate(_: Workload) -> None:
        AutoTokenizer.from_pretrained(options.model)
        engine.model = AutoModelForCausalLM.from_pretrained(options.model, dtype=engine.dtype)
        generate(engine, workload, 16)

    return [time_route("probestore", workload, harvest), time_route("generate, batch 16", workload, load_and_generate)]


def measure_unshared(engine: Engine, options: argparse.Namespace) -> list[dict[str, Any]]:
    workload = Workload.unshared(engine, options.data / "topic-agnews.jsonl", options.rows)
    lengths: list[int] = []
    probestore_row = time_route(
        "probestore",
        workload,
        lambda timed_workload: lengths.extend(
            len(completion.ids) for completion in engine.generate(timed_workload.prompts, timed_workload.params)
        ),
    )
    print(f"{workload.describe()}, {min(lengths)} to {max(lengths)} generated, mean {sum(lengths) / len(lengths):.0f}")
    return [probestore_row, *time_batched_generate(engine, workload, options)]


def measure_single(engine: Engine, options: argparse.Namespace) -> list[dict[str, Any]]:
    sample = Workload.unshared(engine, options.data / "topic-agnews.jsonl", 4)
    workload = Workload(sample.prompts, sample.ids, SamplingParams(24))

    def generate_one_by_one(_: Workload) -> None:
        assert engine.varlen_executor is not None
        engine.varlen_executor.scheduler.prefix_cache.evict()  # or a repeat would find its prompts cached
        for prompt in workload.prompts:
            engine.generate([prompt], workload.params)

    baseline = partial(generate, engine, batch_size=1)
    return [time_route("probestore", workload, generate_one_by_one, 2), time_route("generate", workload, baseline, 2)]


def main() -> None:
    cases = {
        "few-shot": measure_few_shot,
        "unshared": measure_unshared,
        "single": measure_single,
        "with-loading": measure_with_loading,
    }
    parser = create_parser(__doc__)
    parser.add_argument("cases", nargs="+", choices=list(cases))
    parser.add_argument("--recipe", default="cot-sentiment")
    parser.add_argument("--file", default="sentiment-sst2.jsonl")
    parser.add_argument("--batches", type=int, nargs="+", default=[8, 16, 32, 64])
    parser.add_argument("--peer-rows", type=int, default=64, help="rows for each batch size of generate")
    parser.add_argument("--continuous-rows", type=int, default=256, help="rows for generate_batch")
    options = parser.parse_args()
    engine = load_engine(options)
    warm_up = Workload.unshared(engine, options.data / "topic-agnews.jsonl", 2)
    generate(engine, warm_up, 2)
    for case in options.cases:
        rows = cases[case](engine, options)
        for row in rows[1:]:
            row["probestore is"] = f"{rows[0]['prompts/s'] / row['prompts/s']:.2f}x"
        report_results(f"generation-{Path(options.model).name}-{engine.dtype}-{case}", rows)


if __name__ == "__main__":
    main()
