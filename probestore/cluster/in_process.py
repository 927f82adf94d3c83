"""One worker in the calling process. Nothing is pickled, and Ray is never imported."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from probestore.cluster.dispatcher import Stage, TaskDispatcher, WorkerHandle
from probestore.cluster.interface import Cluster, Worker
from probestore.cluster.threads import count_usable_cores, limit_threads


class _InProcessWorkerHandle(WorkerHandle):
    """Computes on the calling thread, where Ctrl-C can stop it."""

    def __init__(self, create_worker: Callable[[], Worker], finish_executor: ThreadPoolExecutor) -> None:
        self._create_worker = create_worker
        self._finish_executor = finish_executor
        self._worker: Any = None

    def submit(self, stage: Stage, value: Any) -> Future[Any]:
        if stage == "finish":
            return self._finish_executor.submit(self._worker.finish, value)
        future: Future[Any] = Future()
        try:
            if stage == "prepare":
                self._worker = self._create_worker()
            future.set_result(self._worker.compute(value) if stage == "compute" else None)
        except Exception as error:
            future.set_exception(error)
        return future

    def reset(self) -> Future[Any]:
        return self.submit("prepare", None) if self._worker is None else super().reset()


class InProcessCluster(Cluster):
    def broadcast[Result](self, function: Callable[[], Result]) -> list[Result]:
        return [function()]

    def close(self) -> None:
        pass

    @contextmanager
    def _open_workers(self, create_worker: Callable[[], Worker]) -> Iterator[TaskDispatcher]:
        with limit_threads(count_usable_cores()), ThreadPoolExecutor(1, "probestore-finish") as finish_executor:
            yield TaskDispatcher([_InProcessWorkerHandle(create_worker, finish_executor)])
