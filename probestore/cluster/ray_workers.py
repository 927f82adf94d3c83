"""Ray's actors and tasks, as worker handles for the dispatcher."""

import pickle
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import OutOfMemoryError, RayError

from probestore.cluster import remote
from probestore.cluster.dispatcher import RetryableError, Stage, WorkerHandle, create_resolved_future, format_error
from probestore.cluster.placement import WorkerResources
from probestore.cluster.ray_internals import get_actor_node_id
from probestore.errors import InvalidInputError


def serialize(value: Any) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise InvalidInputError(f"the work cannot be sent to other processes: {format_error(error)}") from error


def _unwrap_reply(future: Future[remote.Reply], describe_location: Callable[[], str]) -> Any:
    try:
        outcome, value, traceback_text = future.result()
    except RayError as error:
        raise RetryableError(f"a worker was lost ({describe_location()}): {_extract_cause(error)}") from error
    if outcome == "probestore_error":
        error_type, message = value
        raise error_type(message)
    if outcome == "unexpected_error":
        retryable_error = RetryableError(value)
        retryable_error.add_note(traceback_text)
        raise retryable_error
    return pickle.loads(value)


def _extract_cause(error: RayError) -> str:
    """Ray's messages have many lines. The cause is in the last, except for OutOfMemoryError."""
    if isinstance(error, OutOfMemoryError):
        return "its node ran out of memory"
    return str(error).strip().splitlines()[-1][:200]


def _build_ray_options(resources: WorkerResources) -> dict[str, Any]:
    return {"num_cpus": resources.cpu_count, "num_gpus": resources.gpu_count, "accelerator_type": resources.accelerator}


class ActorWorkerHandle(WorkerHandle):
    """An actor that outlives calls, so that each process imports torch once. It is launched again after `stop`."""

    def __init__(self, resources: WorkerResources, setup: remote.WorkerSetup) -> None:
        self._resources = resources
        self._setup = setup
        self._actor: Any = None
        self._pending_calls: set[Future[Any]] = set()

    def assign_call(self, method_name: str, payload: ray.ObjectRef) -> Future[Any]:
        """Set the actor method of the "prepare" stage. The future resolves once the actor has a process."""
        self._prepare_call = method_name, payload
        return self._launch_actor()

    def _launch_actor(self) -> Future[Any]:
        if self._actor is None:
            self._actor = remote.WorkerActor.options(**_build_ray_options(self._resources)).remote(self._setup)  # type: ignore[attr-defined]
            self._ready_future: Future[Any] = self._actor.__ray_ready__.remote().future()
        return self._ready_future

    def submit(self, stage: Stage, value: Any) -> Future[Any]:
        method_name, argument = self._prepare_call if stage == "prepare" else (stage, value)
        future = (
            getattr(self._actor, method_name).remote(serialize(argument) if stage == "compute" else argument).future()
        )
        self._pending_calls.add(future)
        return future

    def get_result(self, future: Future[Any]) -> Any:
        self._pending_calls.discard(future)
        return _unwrap_reply(future, self._describe_node)

    def _describe_node(self) -> str:
        return remote.format_node_name(get_actor_node_id(self._actor))

    def is_scheduled(self) -> bool:
        return self._ready_future.done()

    def reset(self) -> Future[Any]:
        self.stop()
        self._launch_actor()
        return self.submit("prepare", None)

    def release(self) -> None:
        """End a call: free the worker's memory, or kill it if it is still running a call."""
        if self._pending_calls:
            self.stop()
        elif self._actor is not None:
            self._actor.unload_worker.remote()

    def stop(self) -> None:
        if self._actor is not None:
            ray.kill(self._actor)
        self._actor = None
        self._pending_calls.clear()


class TaskWorkerHandle(WorkerHandle):
    """Runs one Ray task at a time, and reserves nothing in between."""

    def __init__(self, resources: WorkerResources, setup: remote.WorkerSetup, function: ray.ObjectRef) -> None:
        self._task = remote.run_task.options(**_build_ray_options(resources))
        self._arguments = setup, function
        self._running_tasks: dict[Future[Any], ray.ObjectRef] = {}

    def submit(self, stage: Stage, value: Any) -> Future[Any]:
        if stage != "compute":
            return create_resolved_future(value)
        reference = self._task.remote(*self._arguments, serialize(value))
        future = reference.future()
        self._running_tasks[future] = reference
        return future

    def get_result(self, future: Future[Any]) -> Any:
        return _unwrap_reply(future, lambda: "in a task") if self._running_tasks.pop(future, None) else future.result()

    def release(self) -> None:
        for reference in self._running_tasks.values():
            ray.cancel(reference, force=True)
