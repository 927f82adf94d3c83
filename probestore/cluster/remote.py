"""What runs inside Ray's worker processes.

Arguments and results are pickled bytes. The process is therefore validated and configured before the caller's code is
imported, and results own their memory, where Ray's would point into an object store that is about to be stopped.
"""

import gc
import itertools
import os
import pickle
import traceback
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import ray
from ray import cloudpickle

import probestore
from probestore.cluster.dispatcher import format_error
from probestore.cluster.placement import WorkerResources
from probestore.cluster.process_isolation import REAL_HOME_VARIABLE
from probestore.cluster.threads import set_thread_count
from probestore.errors import ClusterError, ProbestoreError
from probestore.memory_limits import colocated_workers

# The outcome; a pickled result, an error type and message, or a message; and a traceback.
Reply = tuple[Literal["result", "probestore_error", "unexpected_error"], Any, str]


class WorkerSetup(NamedTuple):
    """`max_worker_count` is None if every node runs as many workers as fit on it."""

    version: str
    resources: WorkerResources
    max_worker_count: int | None


@lru_cache(maxsize=1)
def _initialize_process(setup: WorkerSetup) -> None:
    if probestore.__version__ != setup.version:
        raise ClusterError(f"the driver has probestore {setup.version} but a worker has {probestore.__version__}")
    if home_directory := os.environ.get(REAL_HOME_VARIABLE):
        os.environ["HOME"] = home_directory
    node_id, resources = ray.get_runtime_context().get_node_id(), setup.resources
    node = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == node_id)
    capacity = max(1, resources.count_node_capacity(node))
    colocated_workers.per_node = min(capacity, setup.max_worker_count or capacity)
    colocated_workers.per_gpu = min(resources.workers_per_gpu, colocated_workers.per_node)
    # Workers that were planned before any GPU node existed reserve no CPUs, and divide those of their node.
    set_thread_count(resources.cpu_count or max(1, int(node.get("CPU", 0)) // capacity))


def format_node_name(node_id: str | None) -> str:
    host_names = {node["NodeID"]: node["NodeManagerHostname"] for node in ray.nodes()}
    return f"node {host_names[node_id]}, id {node_id[:8]}" if node_id and node_id in host_names else "node unknown"


def _format_current_node() -> str:
    return format_node_name(ray.get_runtime_context().get_node_id())


def _build_reply(setup: WorkerSetup, compute_result: Callable[[], Any]) -> Reply:
    try:
        _initialize_process(setup)
        return "result", cloudpickle.dumps(compute_result()), ""
    except ProbestoreError as error:
        # Subclasses that are defined elsewhere may have other constructors.
        error_type = next(base for base in type(error).__mro__ if base.__module__ == ProbestoreError.__module__)
        return "probestore_error", (error_type, f"{error} ({_format_current_node()})"), ""
    except Exception as error:
        return "unexpected_error", f"{format_error(error)} ({_format_current_node()})", traceback.format_exc()


@ray.remote(max_retries=0)
def run_task(setup: WorkerSetup, function: bytes, item: bytes) -> Reply:
    return _build_reply(setup, lambda: pickle.loads(function)(pickle.loads(item)))


@ray.remote(concurrency_groups={"finish": 1})  # type: ignore[call-overload]
class WorkerActor:
    """A long-lived process that holds one worker at a time, and what it has computed but not yet finished."""

    def __init__(self, setup: WorkerSetup) -> None:
        self._setup = setup
        self._worker: Any = None
        self._computed_values: dict[int, Any] = {}
        self._result_ids = itertools.count()

    def call_function(self, function: bytes) -> Reply:
        return _build_reply(self._setup, lambda: pickle.loads(function)())

    def load_worker(self, create_worker: bytes) -> Reply:
        return _build_reply(self._setup, lambda: setattr(self, "_worker", pickle.loads(create_worker)()))

    def compute(self, item: bytes) -> Reply:
        def compute_and_retain() -> int:
            result_id = next(self._result_ids)
            self._computed_values[result_id] = self._worker.compute(pickle.loads(item))
            return result_id

        return _build_reply(self._setup, compute_and_retain)

    @ray.method(concurrency_group="finish")
    def finish(self, result_id: int) -> Reply:
        return _build_reply(self._setup, lambda: self._worker.finish(self._computed_values.pop(result_id)))

    def unload_worker(self) -> None:
        self._worker = None
        self._computed_values.clear()
        gc.collect()
