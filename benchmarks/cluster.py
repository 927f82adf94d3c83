"""Ray: two one-core actors against one, the scheduler's cost for each part, and start-up.

python -m benchmarks.cluster [scaling] [scheduler] [start-up] [--parts 10000]
"""

import argparse
import importlib
import os
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil

import probestore as ps
from benchmarks.common import report_results
from probestore.cluster import Cluster, open_cluster
from probestore.cluster.connection import start_local_ray
from probestore.cluster.dispatcher import TaskDispatcher
from probestore.cluster.interface import FunctionWorker
from probestore.harvesting import partitioner
from testing.tiny_models import save_tiny_model

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ["the", "film", "was", "slow", "but", "its", "cast", "and", "music", "made", "up", "for", "a", "thin", "plot"]


@contextmanager
def open_one_core_actors(count: int) -> Iterator[Cluster]:
    with start_local_ray(num_cpus=count), open_cluster(count, "auto", device="cpu") as cluster:
        yield cluster


@contextmanager
def time_dispatcher() -> Iterator[dict[str, float]]:
    """Time a run from the moment when its workers are ready to its last result."""
    metrics: dict[str, float] = {}
    prepare, run = TaskDispatcher.prepare, TaskDispatcher.run

    def run_with_timing(dispatcher: TaskDispatcher, items: Any) -> Iterator[Any]:
        prepare(dispatcher)
        start, cpu_seconds, count = time.perf_counter(), time.process_time(), 0
        with patch.object(dispatcher, "prepare"):
            for indexed_result in run(dispatcher, items):
                count += 1
                yield indexed_result
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_seconds
        metrics.update({"parts": count, "work s": seconds, "driver CPU ms a part": 1000 * cpu_seconds / count})

    with patch.object(TaskDispatcher, "run", run_with_timing):
        yield metrics


def time_harvest(cluster: Cluster, prompts: list[str], model: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory, time_dispatcher() as metrics:
        store = ps.harvest(prompts, model, Path(directory, "store"), compute_dtype="float32", cluster=cluster)
        assert len(store) == len(prompts)
    return metrics


def confine_to_one_core() -> None:
    core = max(os.sched_getaffinity(0))
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, [core])


def measure_scaling() -> list[dict[str, Any]]:
    """256 prompts of 40 tokens, every layer and token written to disk; the best of two runs.

    A lone actor with one compute thread still writes on the spare core, so it is timed confined to one core as well.
    """
    generator = random.Random(0)
    prompts = [" ".join(generator.choices(WORDS, k=40)) for _ in range(256)]

    def measure_best_seconds(cluster: Cluster) -> float:
        return min(time_harvest(cluster, prompts, MODEL_NAME)["work s"] for _ in range(2))

    with open_one_core_actors(1) as cluster:
        unconfined_seconds = measure_best_seconds(cluster)
        cluster.broadcast(confine_to_one_core)
        confined_seconds = measure_best_seconds(cluster)
    with open_one_core_actors(2) as cluster:
        two_actor_seconds = measure_best_seconds(cluster)
    baselines = {"confined to one core": confined_seconds, "free to write on the other core": unconfined_seconds}
    return [
        {
            "one actor": name,
            "one s": one_actor_seconds,
            "two s": two_actor_seconds,
            "speed-up": one_actor_seconds / two_actor_seconds,
        }
        for name, one_actor_seconds in baselines.items()
    ]


def measure_dispatcher(part_count: int) -> list[dict[str, Any]]:
    with open_one_core_actors(2) as cluster, tempfile.TemporaryDirectory() as directory:
        with time_dispatcher() as empty_task_metrics:
            assert sum(cluster.run(partial(FunctionWorker, abs), [-1] * part_count)) == part_count
        with patch.object(
            partitioner, "find_part_boundaries", return_value=np.arange(part_count)
        ):  # each row is a part of its own
            tiny_model_metrics = time_harvest(
                cluster, [f"{row:05}" for row in range(part_count)], save_tiny_model(directory)
            )
    rows = [{"work": "nothing", **empty_task_metrics}, {"work": "harvest, tiny model", **tiny_model_metrics}]
    return [row | {"parts/s": row["parts"] / row["work s"]} for row in rows]


def import_fitting(_: object = None) -> None:
    """What a probe fit needs before it can begin."""
    importlib.import_module("probestore.store")
    importlib.import_module("probestore.probes.logistic")


def measure_startup() -> list[dict[str, Any]]:
    timestamps = [("", time.perf_counter())]

    def record_timestamp(step: str) -> None:
        timestamps.append((step, time.perf_counter()))

    with open_one_core_actors(2) as cluster:
        record_timestamp("start Ray")
        cluster.map(import_fitting, range(30))
        record_timestamp("30 empty fits as tasks, in fresh processes")
        cluster.broadcast(import_fitting)
        record_timestamp("start two actors")
        cluster.map(import_fitting, range(30))
        record_timestamp("30 empty fits on actors that are up")
    record_timestamp("stop Ray")
    return [{"step": step, "seconds": end - start} for (_, start), (step, end) in pairwise(timestamps)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["scaling", "scheduler", "start-up"])
    parser.add_argument("--parts", type=int, default=10_000)
    arguments = parser.parse_args()
    benchmarks = {
        "scaling": measure_scaling,
        "scheduler": partial(measure_dispatcher, arguments.parts),
        "start-up": measure_startup,
    }
    for name in arguments.names:
        report_results(f"cluster-{name}", benchmarks[name]())


if __name__ == "__main__":
    main()
