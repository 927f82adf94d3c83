"""The memory that this process may use: its cgroup's limit, and the workers that share its node and its GPU."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")


@dataclass
class WorkerCounts:
    """Each includes this process."""

    per_node: int = 1
    per_gpu: int = 1


colocated_workers = WorkerCounts()  # set when a worker process starts


def read_memory_limit_bytes() -> int:
    """Return the lowest of the machine's memory and the limits of this process's cgroup and its ancestors."""
    limits = [int(psutil.virtual_memory().total)]
    for path in _iterate_limit_paths():
        with suppress(OSError, ValueError):  # a cgroup without a limit has "max", or no such file
            limits.append(int(path.read_text()))
    return min(limits)


def _iterate_limit_paths() -> Iterator[Path]:
    """Slurm sets the limit on an ancestor, and a container sees its own cgroup at the root."""
    for line in CGROUP_MEMBERSHIP_PATH.read_text().splitlines() if CGROUP_MEMBERSHIP_PATH.exists() else ():
        _, controllers, name = line.split(":", 2)
        cgroup = PurePosixPath(name.lstrip("/"))
        for directory in (cgroup, *cgroup.parents):
            if not controllers:
                yield CGROUP_ROOT / directory / "memory.max"
            elif "memory" in controllers.split(","):
                yield CGROUP_ROOT / "memory" / directory / "memory.limit_in_bytes"
