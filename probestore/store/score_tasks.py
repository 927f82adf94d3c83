"""Splits the scoring of parts into tasks, which run on threads or on a cluster's workers, on a CPU or a GPU."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Protocol

import numpy as np

from probestore.kernels.runtime import get_thread_count
from probestore.store.manifests import Manifest
from probestore.store.part_scorer import PartScorer, ScoredBlock
from probestore.store.selection import MIN_THREADED_BYTES

if TYPE_CHECKING:
    import torch

    from probestore.cluster import Cluster

TASKS_PER_THREAD = 4
CLUSTER_TASK_COUNT = 32
MAX_TASK_VALUES = 1 << 29


class HasManifest(Protocol):
    @property
    def manifest(self) -> Manifest: ...


type Reducer[Part, Result] = Callable[[Sequence[Part], Iterator[ScoredBlock]], Result]


def map_tasks[Part: HasManifest, Result](
    scorer: PartScorer,
    reduce: Reducer[Part, Result],
    parts: Sequence[Part],
    cluster: Cluster | None,
    min_task_rows: int = 0,
) -> Iterator[tuple[int, Result]]:
    """Yields each task's index and `reduce(task's parts, blocks)`, in any order. `reduce` may be run again.

    A cluster's tasks have about `min_task_rows` rows or more.
    """
    if not parts:
        return
    arrays = [part.manifest.arrays[scorer.array_name] for part in parts]
    row_counts, max_task_rows = [array.shape[1] for array in arrays], MAX_TASK_VALUES // arrays[0].shape[2]
    run_task = partial(_run_task, scorer, reduce)
    if cluster is not None:
        task_rows = max(min(sum(row_counts) / CLUSTER_TASK_COUNT, max_task_rows), min_task_rows)
        yield from cluster.map_unordered(run_task, _split_tasks(parts, row_counts, task_rows))
        return
    thread_count = 1
    if _resolve_gpu(scorer.device) is None:  # A GPU's task has reader threads of its own.
        is_small = arrays[0].shard_bytes // arrays[0].shape[0] < MIN_THREADED_BYTES
        thread_count = max(parts[0].manifest.storage.concurrent_read_count, 1 if is_small else get_thread_count())
    if thread_count == 1:
        yield from enumerate(map(run_task, _split_tasks(parts, row_counts, max_task_rows)))
        return
    task_rows = min(sum(row_counts) / (TASKS_PER_THREAD * thread_count), max_task_rows)
    with ThreadPoolExecutor(thread_count, "probestore-score") as pool:
        yield from enumerate(pool.map(run_task, _split_tasks(parts, row_counts, task_rows)))


def _run_task[Part: HasManifest, Result](
    scorer: PartScorer, reduce: Reducer[Part, Result], parts: Sequence[Part]
) -> Result:
    manifests = [part.manifest for part in parts]
    if (device := _resolve_gpu(scorer.device)) is not None:
        from probestore.store.gpu_blocks import reduce_on_gpu

        reader_count = max(manifests[0].storage.concurrent_read_count, get_thread_count())
        if (result := reduce_on_gpu(scorer, manifests, partial(reduce, parts), device, reader_count)) is not None:
            return result
    return reduce(parts, scorer.score_blocks(manifests))


def _resolve_gpu(name: str) -> torch.device | None:
    from probestore.models.devices import resolve_device

    return device if (device := resolve_device(name)).type == "cuda" else None


def _split_tasks[Part](parts: Sequence[Part], row_counts: Sequence[int], task_rows: float) -> list[Sequence[Part]]:
    """Runs of consecutive parts, with about `task_rows` rows each."""
    task_indices = (np.cumsum(row_counts) - np.divide(row_counts, 2)) // task_rows
    starts = np.unique(task_indices, return_index=True)[1].tolist()
    return [parts[start:stop] for start, stop in zip(starts, [*starts[1:], len(parts)], strict=True)]
