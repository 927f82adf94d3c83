"""The engine's steps on a CPU: decoding against llama.cpp, the host's time in a step, and the batched fallback."""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks import llama_cpp
from benchmarks.common import measure_min_seconds, report_results
from benchmarks.generation import generate
from benchmarks.workloads import Workload, create_parser, load_engine
from probestore.engine import Engine, SamplingParams
from probestore.models.source import ModelSource
from probestore.models.tokenizer import TokenIds
from testing.tiny_models import build_tiny_model, build_tiny_tokenizer

PREFIX_LENGTH, STEP_COUNT = 304, 24
LINEAR_ATTENTION = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
LINEAR_ATTENTION |= {
    "linear_num_value_heads": 2,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
FALLBACK_MODELS = {"qwen3_5_text": LINEAR_ATTENTION | {"head_dim": 8}, "mamba": {"state_size": 4}}
Row = dict[str, Any]


def time_decode_steps(engine: Engine, prompts: list[TokenIds], params: SamplingParams) -> list[tuple[int, float]]:
    """The row count and seconds of each step that follows the last prefill."""
    requests, steps = [engine.add_request(ids, params) for ids in prompts], []
    while not requests[-1].token_ids.size > requests[-1].prompt_ids.size:
        engine.step()
    while engine.has_unfinished_requests:
        start = time.perf_counter()
        row_count = len(engine.step())
        steps.append((row_count, time.perf_counter() - start))
    return steps


def measure_decoding(options: argparse.Namespace) -> list[Row]:
    engine, rng, rows = load_engine(options), np.random.default_rng(0), []
    prefix = rng.integers(100, 20_000, PREFIX_LENGTH - 1, dtype=np.int32)
    with tempfile.TemporaryDirectory() as directory:
        paths = {dtype: Path(directory, f"{dtype}.gguf") for dtype in ("float32", "float16")}
        for dtype, path in paths.items():
            llama_cpp.write_gguf(engine.model, path, getattr(np, dtype))
        for row_count in options.row_counts:
            prompts = [np.append(prefix, token) for token in rng.permutation(20_000)[:row_count].astype(np.int32)]
            # Each side gets the better of two runs.
            runs = [time_decode_steps(engine, prompts, SamplingParams(STEP_COUNT + 1)) for _ in range(2)]
            engine_rate = max(np.divide(*np.sum(steps, axis=0)) for steps in runs)
            rows.append({"rows": row_count, "probestore, tokens/s": engine_rate})
            for dtype, path in paths.items():
                sizes = PREFIX_LENGTH, row_count, STEP_COUNT, options.threads
                rate = llama_cpp.measure_decode_rate(options.llama_batched_bench, path, *sizes)
                rows[-1] |= {f"llama.cpp {dtype}": rate, f"ratio to {dtype}": engine_rate / rate}
    return rows


def measure_host_time(_: argparse.Namespace) -> list[Row]:
    """Everything in a step but the model's forward pass, with a stop pattern that never matches."""
    model = build_tiny_model(eos_token_id=None)
    with torch.no_grad():  # Text, as a trained model writes it: no end token, and no stray byte of a longer character.
        tokens = build_tiny_tokenizer().convert_ids_to_tokens(range(model.config.vocab_size))
        model.lm_head.weight[[not (token.isascii() and token.isalnum()) for token in tokens]] = 0
    engine, model_seconds = Engine(ModelSource(model, build_tiny_tokenizer())), []
    assert engine.varlen_executor is not None
    hooked = engine.varlen_executor.runner.model.model
    hooked.register_forward_pre_hook(lambda *_: model_seconds.append(-time.perf_counter()))
    hooked.register_forward_hook(lambda *_: model_seconds.append(model_seconds.pop() + time.perf_counter()))
    prompts = engine.prompt_tokenizer.encode([f"{'An example. ' * 25}Row {row * 7919}" for row in range(256)])
    steps = time_decode_steps(engine, prompts, SamplingParams(48, stop=r"Answer: (\w+)\W"))
    host_seconds = [
        seconds - inside
        for (count, seconds), inside in zip(steps, model_seconds[-len(steps) :], strict=True)
        if count == 256
    ]
    return [
        {"rows": 256, "steps": len(host_seconds), "median ms outside the model": 1e3 * statistics.median(host_seconds)}
    ]


def measure_fallback(_: argparse.Namespace) -> list[Row]:
    """256 prompts of 20 to 80 tokens, against length-sorted transformers at its best batch size."""
    rng, rows = np.random.default_rng(0), []
    ids = [rng.integers(2, 260, length, dtype=np.int32) for length in rng.integers(20, 81, 256)]
    workload = Workload([], ids, SamplingParams(16))
    for kind, settings in FALLBACK_MODELS.items():
        engine = Engine(ModelSource(build_tiny_model(kind, **settings), build_tiny_tokenizer()))
        for name, run_engine, run_baseline in (
            ("harvest", partial(engine.harvest, ids), prefill_in_batches),
            ("generate", partial(engine.complete, ids, workload.params), generate),
        ):
            baseline = min(
                measure_min_seconds(partial(run_baseline, engine, workload, size), 2) for size in (32, 64, 128, 256)
            )
            seconds = measure_min_seconds(run_engine, 4)
            rows.append(
                {"model": kind, "work": name, "prompts/s": len(ids) / seconds, "times transformers": baseline / seconds}
            )
    return rows


@torch.inference_mode()
def prefill_in_batches(engine: Engine, workload: Workload, batch_size: int) -> None:
    rows, tokenizer = sorted((ids.tolist() for ids in workload.ids), key=len), engine.prompt_tokenizer.tokenizer
    for start in range(0, len(rows), batch_size):
        inputs = tokenizer.pad({"input_ids": rows[start : start + batch_size]}, return_tensors="pt")
        engine.model.base_model(**inputs, output_hidden_states=True, use_cache=False)


def measure_cpu_layers(options: argparse.Namespace) -> list[Row]:
    """Our linear kernel against oneDNN with prepacked weights, end to end."""
    engines = {"kernel": load_engine(options)}
    with patch("probestore.engine.cpu_layers.get_backends", list):
        engines["oneDNN"] = load_engine(options)
    rng, rows = np.random.default_rng(0), []
    for name, row_count, prompt_length, new_token_count in (
        ("harvest", 24, 40, 0),
        ("decode", 1, 4, 24),
        ("decode", 16, 4, 16),
    ):
        ids = list(rng.integers(100, 20_000, (row_count, prompt_length), dtype=np.int32))
        run = partial(Engine.harvest, ids=ids, params=SamplingParams(new_token_count))
        seconds = {route: measure_min_seconds(partial(run, engine), 2) for route, engine in engines.items()}
        rows.append({"work": name, "rows": row_count, "times oneDNN": seconds["oneDNN"] / seconds["kernel"]})
    return rows


def main() -> None:
    cases = {
        "decoding": measure_decoding,
        "host": measure_host_time,
        "layers": measure_cpu_layers,
        "fallback": measure_fallback,
    }
    parser = create_parser(__doc__)
    parser.add_argument("cases", nargs="+", choices=list(cases))
    parser.add_argument("--row-counts", type=int, nargs="+", default=[1, 16, 128], help="for decoding")
    parser.add_argument("--llama-batched-bench", type=Path, default=Path("build/llama.cpp/bin/llama-batched-bench"))
    options = parser.parse_args()
    for case in options.cases:
        report_results(f"engine-{case}", cases[case](options))


if __name__ == "__main__":
    main()
