"""The `Worker` protocol that callers implement, and the `Cluster` base class."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, Protocol

from probestore.cluster.dispatcher import TaskDispatcher
from probestore.progress import show_progress


class Worker(Protocol):
    """Works on one item in two stages. `finish` runs on another thread, concurrently with the next item's `compute`.

    An item is retried after a failure, so `finish` must be idempotent.
    """

    def compute(self, item: Any, /) -> Any:
        """Compute a value, which stays in the worker's process."""

    def finish(self, computed: Any, /) -> Any:
        """Write the value, and return a small result for the driver."""


@dataclass
class FunctionWorker:
    function: Callable[[Any], Any]

    def compute(self, item: Any) -> Any:
        return self.function(item)

    def finish(self, computed: Any) -> Any:
        return computed


class Cluster(ABC):
    """A set of workers, used for one call at a time.

    A TransientStorageError is retried, and raised if the last attempt fails too. Any other ProbestoreError ends a call
    at once, with its type. Any other exception, or a lost worker, is retried and then raised as a ClusterError.
    """

    @abstractmethod
    def broadcast[Result](self, function: Callable[[], Result]) -> list[Result]:
        """Call the function on every worker."""

    def run(self, create_worker: Callable[[], Worker], items: Iterable[Any]) -> Generator[Any]:
        """Give each item to the next idle worker, and yield the results of `finish` in completion order.

        Every worker calls `create_worker` before the first item is dispatched, so validation belongs there.
        Items are consumed lazily, and a worker holds at most two.
        """
        items = iter(items)
        if first_items := list(islice(items, 1)):
            with self._open_workers(create_worker) as dispatcher:
                for _, result in dispatcher.run(chain(first_items, items)):
                    yield result

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item], title: str | None = None, unit: str = "tasks"
    ) -> list[Result]:
        """Return `function(item)` for each item, in order. With a title, show a progress bar."""
        items = list(items)
        with show_progress(title, len(items), unit) if title and items else nullcontext(lambda _: None) as advance:
            results: list[Any] = [None] * len(items)
            with closing(self.map_unordered(function, items)) as indexed_results:
                for index, result in indexed_results:
                    results[index] = result
                    advance(1)
        return results

    def map_unordered[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Generator[tuple[int, Result]]:
        """Yield each item's index and `function(item)` in completion order."""
        items = iter(items)
        if first_items := list(islice(items, 1)):
            with self._open_tasks(function) as dispatcher:
                yield from dispatcher.run(chain(first_items, items))

    @abstractmethod
    def close(self) -> None:
        """Stop the workers, and any Ray that this cluster started."""

    @abstractmethod
    def _open_workers(self, create_worker: Callable[[], Worker]) -> AbstractContextManager[TaskDispatcher]: ...

    def _open_tasks(self, function: Callable[[Any], Any]) -> AbstractContextManager[TaskDispatcher]:
        return self._open_workers(partial(FunctionWorker, function))
