"""The loop of steps that all callers of one engine share."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from probestore.engine.executor import Executor
from probestore.engine.request import Request


class StepLoop:
    """Any thread may add and abort requests. One thread at a time runs steps, for every thread's requests."""

    def __init__(self, get_executor: Callable[[Request], Executor]) -> None:
        self._get_executor = get_executor
        self._added: deque[Request] = deque()
        self._aborted_ids: deque[int] = deque()
        self._active: dict[int, tuple[Request, Executor]] = {}
        self._executors: dict[Executor, None] = {}
        self._condition, self._is_busy = threading.Condition(), False

    @property
    def has_requests(self) -> bool:
        return bool(self._added or self._active)

    def add(self, *requests: Request) -> None:
        self._added.extend(requests)

    def abort(self, *request_ids: int) -> None:
        """It takes effect at the start of the next step. A finished or unknown request is ignored."""
        self._aborted_ids.extend(request_ids)

    @contextmanager
    def lock(self, is_done: Callable[[], bool] = lambda: False) -> Iterator[bool]:
        """Wait for the right to run steps, and yield True. Yield False if another thread's step made `is_done` true."""
        with self._condition:
            self._condition.wait_for(lambda: not self._is_busy or is_done())
            is_owner = not is_done()
            self._is_busy |= is_owner
        try:
            with torch.inference_mode():
                yield is_owner
        finally:
            if is_owner:
                with self._condition:
                    self._is_busy = False
                    self._condition.notify_all()

    def step(self) -> list[Request]:
        """Hold the lock. Returns the requests that advanced or ended."""
        aborted_ids = _drain(self._aborted_ids)  # First, so that each of them has been added.
        for request in _drain(self._added):
            self._start(request)
        aborted = [
            self._active[request_id][0] for request_id in dict.fromkeys(aborted_ids) if request_id in self._active
        ]
        return self._cancel(aborted) + self._step_executors()

    def run_alone(self, requests: list[Request]) -> None:
        """Hold the lock. Finish the running requests, then run these with no other, and raise the first error."""
        self.finish_running()
        try:
            for request in requests:
                self._start(request)
            while self._active:
                for request in self._step_executors():
                    if request.error is not None:
                        raise request.error
        finally:
            self._cancel([request for request, _ in self._active.values()])

    def finish_running(self) -> None:
        while self._active:
            self._step_executors()

    def _start(self, request: Request) -> None:
        executor = self._get_executor(request)
        self._active[request.request_id], self._executors[executor] = (request, executor), None
        executor.add(request)

    def _step_executors(self) -> list[Request]:
        requests = [request for executor in self._executors if executor.has_requests for request in executor.step()]
        self._retire([request for request in requests if request.is_finished])
        return requests

    def _cancel(self, requests: list[Request]) -> list[Request]:
        if requests:
            for request in requests:
                request.is_finished = True
            for executor in self._executors:
                executor.remove(requests)
            self._retire(requests)
        return requests

    def _retire(self, requests: list[Request]) -> None:
        for request in requests:
            self._active.pop(request.request_id)[1].sampler.release(request)
            if request.on_finish is not None:
                request.on_finish(request)


def _drain[Item](queue: deque[Item]) -> list[Item]:
    return [queue.popleft() for _ in range(len(queue))]
