"""What the store adds to a harvest, and how harvests scale: `python -m benchmarks.store_harvesting [NAME...]`.

writing  the whole of `ps.harvest` against the same with no part written, and against the engine alone
rows     ten times the rows: time, and the worker's peak memory
disk     the rate at which one worker commits parts of an 8B model
"""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch
from warnings import catch_warnings

import numpy as np
import torch

import probestore as ps
from benchmarks.common import report_results
from probestore.data import Template, read_rows
from probestore.engine import Engine
from probestore.kernels.quantization import HookPointStates
from probestore.models.devices import resolve_dtype
from probestore.store.format import PartSpec, PartText
from probestore.store.parts import PartData, TokenIndex, commit_part
from probestore.store.storage import LocalStorage

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA_PATH = Path("../shared/data/sentiment-sst2.jsonl")


def build_few_shot_template() -> Template:
    """About 300 shared tokens before each row's suffix."""
    examples = "".join(f"Review: {text}\nIt is a review.\n\n" for text in read_rows(DATA_PATH)["text"].to_pylist()[-9:])
    return Template("Review: {{ text }}\nSay whether this review is positive or negative. It is", preamble=examples)


def time_harvest(row_count: int, model: Any, **options: Any) -> float:
    table, template = read_rows(DATA_PATH, row_count), build_few_shot_template()
    with TemporaryDirectory(dir="build") as output_directory:
        start = time.perf_counter()
        ps.harvest(table, model, output_directory, template=template, **options)
        return time.perf_counter() - start


def measure_write_overhead(dtype: str) -> list[dict[str, Any]]:
    engine = Engine(MODEL_NAME, dtype)
    time_harvest(8, engine)
    harvest_seconds, no_write_seconds, engine_seconds = [], [], []
    for _ in range(2):
        with patch.object(engine, "harvest", wraps=engine.harvest) as spy:
            harvest_seconds.append(time_harvest(256, engine))
        with (
            patch("probestore.store.writer.commit_part", lambda *args: None),
            catch_warnings(action="ignore"),
        ):
            no_write_seconds.append(time_harvest(256, engine))
        start = time.perf_counter()
        for call in spy.call_args_list:
            engine.harvest(*call.args)
        engine_seconds.append(time.perf_counter() - start)
    return [
        {
            "work": f"{engine.dtype}, {name}",
            "seconds": min(harvest_seconds),
            "baseline": min(baseline_seconds),
            "ratio": min(harvest_seconds) / min(baseline_seconds),
        }
        for name, baseline_seconds in (
            ("against no writing", no_write_seconds),
            ("against the engine alone", engine_seconds),
        )
    ]


def measure_write_overheads() -> list[dict[str, Any]]:
    dtypes = sorted({"float32", resolve_dtype("auto", "bfloat16")})
    return [row for dtype in dtypes for row in measure_write_overhead(dtype)]


def measure_scaling() -> list[dict[str, Any]]:
    def measure_in_subprocess(row_count: int) -> list[float]:
        command = [sys.executable, "-m", __spec__.name, "--single-harvest", str(row_count)]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    (seconds, memory), (scaled_seconds, scaled_memory) = measure_in_subprocess(300), measure_in_subprocess(3000)
    return [
        {"work": "10x rows, time", "seconds": scaled_seconds, "baseline": seconds, "ratio": scaled_seconds / seconds},
        {"work": "10x rows, peak memory", "MB": scaled_memory, "baseline": memory, "ratio": scaled_memory / memory},
    ]


def measure_single_harvest(row_count: int) -> list[float]:
    seconds = time_harvest(row_count, Engine(MODEL_NAME))
    return [seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3]


def measure_commit_rate() -> list[dict[str, Any]]:
    activations = torch.ones(32, 4096, 4096, dtype=torch.bfloat16)
    index = TokenIndex(np.zeros(4096), np.zeros(1), np.array([0, 1]), np.array([[0, 4096]]))
    data = PartData(index, PartText(["prompt"], {}), {"residual": HookPointStates(activations, activations[:, -1:])})

    def time_commit() -> float:
        with TemporaryDirectory(dir="build") as output_directory:
            start = time.perf_counter()
            commit_part(LocalStorage(output_directory), PartSpec(0, 1, 4096, ""), data, compress=False)
            return time.perf_counter() - start

    seconds = min(time_commit() for _ in range(3))
    return [
        {
            "work": "commit a part",
            "seconds": seconds,
            "MB": activations.nbytes / 1e6,
            "GB/s": activations.nbytes / seconds / 1e9,
        }
    ]


if __name__ == "__main__":
    Path("build").mkdir(exist_ok=True)
    if sys.argv[1:2] == ["--single-harvest"]:
        print(json.dumps(measure_single_harvest(int(sys.argv[2]))))
    else:
        benchmarks = {"writing": measure_write_overheads, "rows": measure_scaling, "disk": measure_commit_rate}
        report_results("store_harvesting", [row for name in sys.argv[1:] or benchmarks for row in benchmarks[name]()])
