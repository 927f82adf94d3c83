"""Where the kernels run: the CPU target, the thread count and the back ends of this build."""

import os
import sys

from probestore import _core
from probestore.errors import InvalidInputError

MAX_THREADS = 1024
_is_forked = False


def _mark_forked() -> None:
    global _is_forked
    _is_forked = True


os.register_at_fork(after_in_child=_mark_forked)

if _target := os.environ.get("PROBESTORE_CPU_TARGET"):
    _core.set_cpu_target(_target)


def get_thread_count(threads: int | None = None) -> int:
    """The threads to run on: as many as asked for, else torch's number if it is loaded, else OpenMP's."""
    if threads is None:
        threads = getattr(sys.modules.get("torch"), "get_num_threads", _core.openmp_threads)()
    elif not isinstance(threads, int) or not 1 <= threads <= MAX_THREADS:
        raise InvalidInputError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    return 1 if _is_forked else threads  # In a forked child, GNU OpenMP would wait for ever for the parent's threads.


def get_backends() -> list[str]:
    """What this build computes with on this machine, such as ["avx512", "openmp", "cuda"]."""
    availability = {_core.cpu_target(): True, "openmp": _core.openmp, "cuda": _core.cuda}
    return [name for name, is_built in availability.items() if is_built]
