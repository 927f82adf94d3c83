"""Keep thread pools within a process's share of the cores: one thread too many can cost a factor of three."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from threadpoolctl import ThreadpoolController, threadpool_limits

_THREAD_COUNT_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "RAYON_NUM_THREADS",
)


def count_usable_cores() -> int:
    """The cores that this process may use, given its affinity and its cgroup's quota."""
    from joblib import cpu_count  # only the driver needs it

    return int(cpu_count())


def set_thread_count(thread_count: int) -> None:
    """Size the pools of a worker process: those that are loaded, and those that load later."""
    os.environ.update(dict.fromkeys(_THREAD_COUNT_VARIABLES, str(thread_count)))
    threadpool_limits(thread_count)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(thread_count)


@contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    """Shrink the caller's own pools for the duration of the block. A lower setting is kept."""
    import torch

    with ExitStack() as restore_stack:
        if torch.get_num_threads() > thread_count:
            restore_stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(thread_count)
        for pool in ThreadpoolController().lib_controllers:
            if pool.num_threads > thread_count:
                restore_stack.callback(pool.set_num_threads, pool.num_threads)
                pool.set_num_threads(thread_count)
        yield
