"""Dispatching items to idle workers, with retries. This module uses only futures, never Ray.

No item is queued at a worker: the next one is sent when a `compute` returns. That costs a round trip of about a
millisecond, and at the end of a run no item waits behind a slow worker while another is idle.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, Literal

from probestore.errors import ClusterError, ProbestoreError, TransientStorageError

MAX_ATTEMPTS = 4
MAX_TASKS_PER_WORKER = 2
HEALTH_CHECK_INTERVAL_SECONDS = 1.0
GROWTH_CHECK_INTERVAL_SECONDS = 5.0

# An item stream yields this while its next item depends on the result of an unfinished one. It is polled again.
NOT_READY = object()

Stage = Literal["prepare", "compute", "finish"]

logger = logging.getLogger(__name__)


class RetryableError(Exception):
    """A lost worker, or an unexpected exception in a remote one. The message is one line."""


def format_error(error: BaseException) -> str:
    if isinstance(error, RetryableError | ProbestoreError):
        return str(error)
    return " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")


class WorkerHandle:
    """The driver's reference to one worker."""

    def submit(self, stage: Stage, value: Any) -> Future[Any]:
        raise NotImplementedError

    def get_result(self, future: Future[Any]) -> Any:
        return future.result()

    def is_scheduled(self) -> bool:
        """Return False while its process is waiting for resources."""
        return True

    def reset(self) -> Future[Any]:
        """Recover from a failure: a failed CUDA call, for example, invalidates its whole process."""
        return create_resolved_future(None)


def create_resolved_future(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future


@dataclass
class _Task:
    index: int
    item: Any
    failure_count: int = 0


@dataclass(eq=False)
class _WorkerState:
    handle: WorkerHandle
    is_ready: bool = False
    is_computing: bool = False
    task_count: int = 0
    failed_start_count: int = 0
    prepare_result: Any = None


class TaskDispatcher:
    """Runs one call on a set of workers.

    `check_health` is called while no event arrives, and may raise. `launch_workers` is called periodically, and returns
    the handles of any workers that it has added.
    """

    def __init__(
        self,
        handles: Sequence[WorkerHandle],
        check_health: Callable[[], None] = lambda: None,
        launch_workers: Callable[[], Sequence[WorkerHandle]] = tuple,
    ) -> None:
        self._workers = [_WorkerState(handle) for handle in handles]
        self._check_health = check_health
        self._launch_workers = launch_workers
        self._next_growth_check_time = time.monotonic() + GROWTH_CHECK_INTERVAL_SECONDS
        self._events: SimpleQueue[tuple[_WorkerState, Stage, Any, Future[Any]]] = SimpleQueue()
        self._idle_workers: dict[_WorkerState, None] = {}  # an ordered set
        self._pending_tasks: deque[_Task] = deque()
        self._unfinished_count = 0

    def prepare(self) -> list[Any]:
        """Start every worker, and return the results of those that are scheduled. The others join later."""
        for worker in self._workers:
            self._track_future(worker, "prepare", None, worker.handle.submit("prepare", None))
        while not self._idle_workers or any(
            not worker.is_ready and worker.handle.is_scheduled() for worker in self._workers
        ):
            self._handle_event()
        return [worker.prepare_result for worker in self._workers if worker.is_ready]

    def run(self, items: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        """Yield each item's index and result."""
        self.prepare()
        tasks = (None if item is NOT_READY else _Task(index, item) for index, item in enumerate(items))
        while self._prefetch_task(tasks) or self._unfinished_count:
            if self._pending_tasks and time.monotonic() > self._next_growth_check_time:
                self._add_workers()
            # Events have priority: they may end the run, and an in-process `compute` blocks.
            if self._idle_workers and self._pending_tasks and self._events.empty():
                self._dispatch_task()
            elif indexed_result := self._handle_event():
                yield indexed_result

    def _add_workers(self) -> None:
        for handle in self._launch_workers():
            self._workers.append(worker := _WorkerState(handle))
            self._track_future(worker, "prepare", None, handle.submit("prepare", None))
        self._next_growth_check_time = time.monotonic() + GROWTH_CHECK_INTERVAL_SECONDS

    def _prefetch_task(self, tasks: Iterator[_Task | None]) -> bool:
        """Keep one task pending, so that no worker waits for its item to be built."""
        if not self._pending_tasks and (task := next(tasks, None)):
            self._pending_tasks.append(task)
            self._unfinished_count += 1
        return bool(self._pending_tasks)

    def _dispatch_task(self) -> None:
        worker, task = next(iter(self._idle_workers)), self._pending_tasks.popleft()
        del self._idle_workers[worker]
        worker.is_computing = True
        worker.task_count += 1
        self._track_future(worker, "compute", task, worker.handle.submit("compute", task.item))

    def _track_future(self, worker: _WorkerState, stage: Stage, task: _Task | None, future: Future[Any]) -> None:
        # A closure over `future` would be a reference cycle, which keeps its item alive until a garbage collection.
        future.add_done_callback(lambda done_future: self._events.put((worker, stage, task, done_future)))

    def _handle_event(self) -> tuple[int, Any] | None:
        try:
            worker, stage, task, future = self._events.get(timeout=HEALTH_CHECK_INTERVAL_SECONDS)
        except Empty:
            self._check_health()
            return None
        indexed_result = None
        if stage == "compute":
            worker.is_computing = False
        try:
            value = worker.handle.get_result(future)
        except Exception as error:
            if isinstance(error, ProbestoreError) and not isinstance(error, TransientStorageError):
                raise
            self._schedule_retry(worker, task, error)
        else:
            if stage == "prepare":
                worker.is_ready, worker.failed_start_count, worker.prepare_result = True, 0, value
            elif stage == "compute":
                self._track_future(worker, "finish", task, worker.handle.submit("finish", value))
            else:
                worker.task_count -= 1
                self._unfinished_count -= 1
                indexed_result = task.index, value
        if worker.is_ready and not worker.is_computing and worker.task_count < MAX_TASKS_PER_WORKER:
            self._idle_workers[worker] = None
        elif not worker.is_ready and not worker.task_count:
            self._track_future(worker, "prepare", None, worker.handle.reset())
        return indexed_result

    def _schedule_retry(self, worker: _WorkerState, task: _Task | None, error: Exception) -> None:
        """Requeue `task`. Unless only storage failed, the worker is reset once its other task, if any, has ended."""
        is_storage_error = isinstance(error, TransientStorageError)
        if not is_storage_error:
            worker.is_ready = False
            self._idle_workers.pop(worker, None)
        if task:
            worker.task_count -= 1
            task.failure_count += 1
            self._pending_tasks.appendleft(task)
        else:
            worker.failed_start_count += 1
        if (task.failure_count if task else worker.failed_start_count) == MAX_ATTEMPTS:
            failure = "the same task failed" if task else "a worker failed to start"
            error_type = TransientStorageError if is_storage_error else ClusterError
            raise error_type(f"{failure} {MAX_ATTEMPTS} times: {format_error(error)}") from error
        logger.warning("Retrying after %s", format_error(error))
