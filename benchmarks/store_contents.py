"""int8 against bfloat16 and float8, and the writer against a plain write.

python -m benchmarks.store_contents accuracy|reading|writer [--data DIRECTORY] [--megabytes N] [--threads N]
"""

import argparse
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

import probestore as ps
from benchmarks.common import report_results
from probestore.data import read_rows
from probestore.engine import Engine
from probestore.kernels.quantization import HookPointStates
from probestore.models.sublayers import NAMED_HOOK_POINTS
from probestore.store import Store
from probestore.store.format import PartSpec, PartText
from probestore.store.parts import PartData, TokenIndex, commit_part
from probestore.store.storage import LocalStorage
from testing.synthetic_stores import write_synthetic_store

LAYERS_BY_MODEL = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": [5, 15, 28],
    "HuggingFaceTB/SmolLM2-360M-Instruct": [5, 16, 30],
    "EleutherAI/pythia-70m": [1, 3, 5],
}
PROMPT_COUNT, PROMPT_TOKENS = 8, 512
PART_TOKENS = 1 << 14
FLOAT8_MAX = torch.finfo(torch.float8_e4m3fn).max


def compute_mean_relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return ((actual.float() - expected).norm(dim=1) / expected.norm(dim=1)).mean().item()


def round_to_float8(states: torch.Tensor) -> torch.Tensor:
    scales = states.abs().amax(1, keepdim=True) / FLOAT8_MAX
    return (states / scales).to(torch.float8_e4m3fn).float() * scales


def read_tokens(store: Store, layer: int, hook_point: str) -> torch.Tensor:
    return torch.cat([store.activations(row, layer, hook_point=hook_point) for row in range(len(store))]).float()


def count_hook_point_bytes(store: Store, hook_point: str) -> int:
    """The size of a store of this hook point alone: every file but those of the other hook points."""

    def is_counted(path: Path) -> bool:
        *prefix, kind = path.parent.name.split("-")[1:] or [""]
        is_state = kind in ("last", "activations", "token_scales", "channel_statistics")
        return not is_state or (prefix or ["residual"]) == [hook_point]

    return sum(path.stat().st_size for path in Path(store.location).rglob("*") if path.is_file() and is_counted(path))


def measure_accuracy(options: argparse.Namespace) -> list[dict[str, Any]]:
    """Errors are those of the values that the readers return, against the bfloat16 store's."""
    text, results = "\n".join(read_rows(options.data / "topic-agnews.jsonl", 200)["text"].to_pylist()), []
    for model_name in options.models or LAYERS_BY_MODEL:
        engine, layers = Engine(model_name, device="cpu"), LAYERS_BY_MODEL[model_name]
        token_ids = engine.prompt_tokenizer.tokenizer(text, verbose=False)["input_ids"][: PROMPT_COUNT * PROMPT_TOKENS]
        prompts = [{"input_ids": row} for row in np.reshape(token_ids, (PROMPT_COUNT, -1)).tolist()]
        with TemporaryDirectory() as directory:
            harvest = partial(ps.harvest, prompts, engine, layers=layers, hook_points=NAMED_HOOK_POINTS)
            reference, quantized = harvest(f"{directory}/bfloat16"), harvest(f"{directory}/int8", store_dtype="int8")
            for hook_point in NAMED_HOOK_POINTS:
                byte_ratio = count_hook_point_bytes(quantized, hook_point) / count_hook_point_bytes(
                    reference, hook_point
                )
                for layer in layers:
                    expected = read_tokens(reference, layer, hook_point)
                    error = compute_mean_relative_error(read_tokens(quantized, layer, hook_point), expected)
                    float8_error = compute_mean_relative_error(round_to_float8(expected), expected)
                    results.append(
                        {
                            "model": model_name,
                            "hook point": hook_point,
                            "layer": layer,
                            "bytes / bfloat16's": byte_ratio,
                            "int8 error %": 100 * error,
                            "float8 error %": 100 * float8_error,
                            "float8 / int8": float8_error / error,
                        }
                    )
    return results


def time_alternately(functions: list[Callable[[], float]], repeats: int = 5) -> list[float]:
    """The least of each work's own timings. Alternating spreads any load over all of them."""
    return np.min([[function() for function in functions] for _ in range(repeats)], axis=0).tolist()


def time_call(clock: Callable[[], float], function: Callable[..., object], *arguments: Any) -> float:
    start = clock()
    function(*arguments)
    return clock() - start


def write_random_store(location: str, dtype: str, width: int, token_count: int) -> Store:
    part_count = max(1, token_count // PART_TOKENS)
    token_ids = [np.full(PART_TOKENS, part_index) for part_index in range(part_count)]
    states = torch.randn(PART_TOKENS, width, generator=torch.manual_seed(0))
    rows_by_part = list(np.arange(part_count)[:, None])
    return write_synthetic_store(location, token_ids, rows_by_part, lambda _: states, width, dtype=dtype)


def load_shuffled(store: Store) -> None:
    for _ in store.token_batches(0):
        pass


def measure_reading(options: argparse.Namespace) -> list[dict[str, Any]]:
    results = []
    for width in (576, 4096):
        with TemporaryDirectory(dir=options.ram_disk) as directory:
            token_count = (options.megabytes << 20) // (2 * width)
            stores = [
                write_random_store(f"{directory}/{name}", name, width, token_count) for name in ("bfloat16", "int8")
            ]
            functions: dict[str, Callable[[Store], object]] = {
                f"score {probe_count} probes": partial(
                    Store.score, weights=torch.randn(probe_count, width), bias=None, layer=0, tokens="all", device="cpu"
                )
                for probe_count in (1, 8, 64)
            }
            for name, function in (functions | {"shuffled batches": load_shuffled}).items():
                seconds = time_alternately([partial(time_call, options.clock, function, store) for store in stores])
                bfloat16_time, int8_time = np.multiply(seconds, 1e9 / stores[0].lengths().sum()).tolist()
                results.append(
                    {
                        "work": name,
                        "width": width,
                        "bfloat16 ns/token": bfloat16_time,
                        "int8 ns/token": int8_time,
                        "int8 / bfloat16": int8_time / bfloat16_time,
                    }
                )
    return results


def measure_writer(options: argparse.Namespace) -> list[dict[str, Any]]:
    """The plain write gives each thread one file, and an equal slice of the same bytes."""
    token_count = (options.megabytes << 20) // (32 * 4096 * 2)
    states = torch.randn(token_count, 4096).bfloat16().repeat(32, 1, 1)
    index = TokenIndex(np.zeros(token_count), np.zeros(1), np.array([0, 1]), np.array([[0, token_count]]))
    data = PartData(index, PartText(["prompt"], {}), {"residual": HookPointStates(states, states[:, -1:])})

    def write_file(path: str, values: np.ndarray) -> None:
        with open(path, "xb") as file:
            file.write(values)
            os.fsync(file.fileno())

    def write_plainly(directory: str) -> None:
        slices = np.array_split(states.view(torch.uint8).numpy().ravel(), torch.get_num_threads())
        with ThreadPoolExecutor(len(slices)) as pool:
            list(pool.map(write_file, [f"{directory}/{index}" for index in range(len(slices))], slices))

    def write_part(directory: str) -> None:
        commit_part(LocalStorage(directory), PartSpec(0, 1, token_count, ""), data, compress=False)

    def time_write(write: Callable[[str], None]) -> float:
        with TemporaryDirectory(dir=options.ram_disk) as directory:
            return time_call(options.clock, write, directory)

    results = []
    for thread_count in sorted({1, options.threads}):
        torch.set_num_threads(thread_count)
        plain_seconds, part_seconds = time_alternately(
            [partial(time_write, write) for write in (write_plainly, write_part)]
        )
        results.append(
            {
                "threads": thread_count,
                "plain GB/s": states.nbytes / plain_seconds / 1e9,
                "writer GB/s": states.nbytes / part_seconds / 1e9,
                "writer / plain": plain_seconds / part_seconds,
            }
        )
    return results


def main() -> None:
    benchmarks = {"accuracy": measure_accuracy, "reading": measure_reading, "writer": measure_writer}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=benchmarks)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--models", nargs="+", choices=LAYERS_BY_MODEL)
    parser.add_argument("--megabytes", type=int, default=1024, help="of bfloat16 states to read or write")
    parser.add_argument("--threads", type=int, default=os.process_cpu_count())
    parser.add_argument("--ram-disk", default="/dev/shm")
    parser.add_argument(
        "--cpu-time", dest="clock", action="store_const", const=time.process_time, default=time.perf_counter
    )
    options = parser.parse_args()
    for name in options.names:
        torch.set_num_threads(options.threads)
        report_results(f"store_contents_{name}", benchmarks[name](options))


if __name__ == "__main__":
    main()
