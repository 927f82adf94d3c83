"""Workers on Ray, which is started or joined by the first call that has work to do.

Every requested worker is an actor from the start, and Ray reports those that no node can hold to its autoscaler. That
demand belongs to the job and ends with it, whereas `request_resources` is one value for the whole cluster, which
replaces that of other jobs and outlives a killed driver.
"""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from typing import Any

import ray

import probestore
from probestore.cluster.connection import connect_to_ray, start_local_ray
from probestore.cluster.dispatcher import TaskDispatcher
from probestore.cluster.interface import Cluster, Worker
from probestore.cluster.placement import (
    NodeResources,
    ResourceRequest,
    WorkerResources,
    format_resource_error,
    plan_workers,
    share_gpus,
)
from probestore.cluster.ray_internals import list_available_resources
from probestore.cluster.ray_workers import ActorWorkerHandle, TaskWorkerHandle, serialize
from probestore.cluster.remote import WorkerSetup
from probestore.cluster.threads import count_usable_cores
from probestore.errors import ClusterError

RESOURCE_TIMEOUT_SECONDS = 600.0  # with no usable node; a cloud machine takes minutes to start
LAUNCH_TIMEOUT_SECONDS = 60.0  # for workers that fit on the nodes, before work starts without them

logger = logging.getLogger(__name__)


class RayCluster(Cluster):
    def __init__(self, request: ResourceRequest, address: str | None) -> None:
        self._request = request
        self._address = address
        self._cleanup = ExitStack()
        self._actors: list[ActorWorkerHandle] = []
        self._has_pending_actors = False
        self._no_capacity_since: float | None = None

    def broadcast[Result](self, function: Callable[[], Result]) -> list[Result]:
        with self._open_actors("call_function", function) as dispatcher:
            return dispatcher.prepare()

    def close(self) -> None:
        self._cleanup.close()

    def _open_workers(self, create_worker: Callable[[], Worker]) -> AbstractContextManager[TaskDispatcher]:
        return self._open_actors("load_worker", create_worker)

    @contextmanager
    def _open_tasks(self, function: Callable[[Any], Any]) -> Iterator[TaskDispatcher]:
        payload = serialize(function)
        worker_count, resources, setup = self._worker_plan
        # Running actors have imported torch already. And Ray starts a new process for every task that has a GPU.
        if self._actors or resources.gpu_count:
            with super()._open_tasks(function) as dispatcher:
                yield dispatcher
            return
        payload_reference = ray.put(payload)
        handles = [TaskWorkerHandle(resources, setup, payload_reference) for _ in range(worker_count)]
        with ExitStack() as stack:
            for handle in handles:
                stack.callback(handle.release)
            yield TaskDispatcher(handles, self._check_capacity)

    @contextmanager
    def _open_actors(self, method_name: str, function: Callable[[], Any]) -> Iterator[TaskDispatcher]:
        payload = serialize(function)
        _, resources, _ = self._worker_plan
        payload_reference = ray.put(payload)
        with ExitStack() as stack:

            def assign_call(actor: ActorWorkerHandle) -> Future[Any]:
                stack.callback(actor.release)
                return actor.assign_call(method_name, payload_reference)

            def launch_workers() -> list[ActorWorkerHandle]:
                for actor in (actors := self._add_actors()):
                    assign_call(actor)
                return actors

            self._add_actors()
            launch_futures = list(map(assign_call, self._actors))
            # Wait, so that every worker is validated before work starts; but not for a missing node, and at most once.
            should_wait = not self._has_pending_actors and resources.count_capacity(_list_live_nodes()) >= len(
                self._actors
            )
            if should_wait and (pending_futures := wait(launch_futures, LAUNCH_TIMEOUT_SECONDS).not_done):
                logger.warning(
                    "%d of %d workers are waiting for resources that are in use",
                    len(pending_futures),
                    len(self._actors),
                )
                self._has_pending_actors = True
            yield TaskDispatcher(self._actors, self._check_capacity, launch_workers)

    def _add_actors(self) -> list[ActorWorkerHandle]:
        """Return the handles that were missing. Without a requested count, that includes one for each new GPU."""
        worker_count, resources, setup = self._worker_plan
        if setup.max_worker_count is None:
            worker_count = max(worker_count, resources.count_capacity(_list_live_nodes()))
        actors = [ActorWorkerHandle(resources, setup) for _ in range(len(self._actors), worker_count)]
        for actor in actors:
            self._cleanup.callback(actor.stop)
        self._actors += actors
        return actors

    @cached_property
    def _worker_plan(self) -> tuple[int, WorkerResources, WorkerSetup]:
        """Connect, and choose the workers. Only a Ray that this cluster starts is known not to grow."""
        request, can_grow = self._request, bool(self._address or ray.is_initialized())
        if can_grow:
            self._cleanup.enter_context(connect_to_ray(self._address))
        else:
            # More workers than cores share them, with one thread each.
            self._cleanup.enter_context(start_local_ray(num_cpus=max(count_usable_cores(), request.workers or 1)))
            request = share_gpus(request, _list_live_nodes())
        nodes = _list_live_nodes()
        worker_count, resources = plan_workers(request, nodes, list_available_resources())
        if resources.count_capacity(nodes) < worker_count:
            if not can_grow:
                raise ClusterError(format_resource_error(worker_count, resources, nodes))
            _warn_of_missing_nodes(worker_count, resources, nodes)
        if can_grow and request.device == "auto" and not resources.gpu_count:
            logger.warning(
                "No node of the Ray cluster has a GPU, so the workers run on CPUs. To request GPU nodes from an "
                "autoscaler, pass --device cuda or --accelerator; to choose CPUs, pass --device cpu"
            )
        max_worker_count = request.workers if resources.gpu_count else worker_count
        return worker_count, resources, WorkerSetup(probestore.__version__, resources, max_worker_count)

    def _check_capacity(self) -> None:
        """Raise ClusterError once no node has had capacity for a worker for RESOURCE_TIMEOUT_SECONDS."""
        worker_count, resources, _ = self._worker_plan
        nodes = _list_live_nodes()
        if resources.count_capacity(nodes):
            self._no_capacity_since = None
        elif self._no_capacity_since is None:
            self._no_capacity_since = time.monotonic()
        elif time.monotonic() - self._no_capacity_since > RESOURCE_TIMEOUT_SECONDS:
            raise ClusterError(
                f"no node could run a worker for {RESOURCE_TIMEOUT_SECONDS:g} s: "
                f"{format_resource_error(worker_count, resources, nodes)}"
            )


def _warn_of_missing_nodes(worker_count: int, resources: WorkerResources, nodes: list[NodeResources]) -> None:
    shortage = format_resource_error(worker_count, resources, nodes)
    if not resources.count_capacity(nodes):
        logger.warning("Waiting up to %g s for a node to join: %s", RESOURCE_TIMEOUT_SECONDS, shortage)
    else:
        advice = ". To share GPUs instead, pass a fraction as --gpus-per-worker" if resources.gpu_count == 1 else ""
        logger.warning("The other workers start when nodes join: %s%s", shortage, advice)


def _list_live_nodes() -> list[NodeResources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]
