"""Mapping a caller's rows to the parts that hold them, and reading those parts in threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from probestore.errors import InvalidInputError
from probestore.store.catalog import Catalog, group_by_part
from probestore.store.format import PART_KIND, POSITION_COLUMN, format_manifest_name
from probestore.store.manifests import Manifest
from probestore.store.storage import Storage

type RowSelector = slice | ArrayLike | None  # a slice, row indices, a boolean mask, or None for all rows

MIN_THREADED_BYTES = 1 << 20


class PartSelection(NamedTuple):
    """The selected rows of one part: their `local_indices` in it, and their `output_indices` in the result."""

    manifest: Manifest
    local_indices: np.ndarray
    output_indices: np.ndarray


def resolve_rows(rows: RowSelector, row_count: int) -> np.ndarray:
    """Return `rows` as non-negative int64 indices."""
    if rows is None or isinstance(rows, slice):
        return np.arange(*(rows or slice(None)).indices(row_count))
    indices = np.asarray(rows)
    if indices.dtype == bool and indices.shape == (row_count,):
        return np.flatnonzero(indices)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise InvalidInputError(
            f"rows must be a slice, a list of row indices, or a mask of {row_count:,} booleans, "
            f"not {indices.dtype} values of shape {indices.shape}"
        )
    if len(out_of_range := indices[(indices >= row_count) | (indices < -row_count)]):
        raise InvalidInputError(f"there is no row {out_of_range[0]}: the store has {row_count:,} rows")
    return indices.astype(np.int64) % max(row_count, 1)


def get_part_manifests(catalog: Catalog, part_numbers: Sequence[int]) -> list[Manifest]:
    """Raise InvalidInputError if a part is not committed."""
    manifests = []
    for part_number, manifest in zip(part_numbers, catalog.find_part_manifests(part_numbers), strict=True):
        if manifest is None:
            raise InvalidInputError(
                f"{catalog.storage.location} is unfinished: {format_manifest_name(PART_KIND, part_number)} has not "
                "been harvested; run the harvest again to finish it"
            )
        manifests.append(manifest)
    return manifests


def select_parts(catalog: Catalog, row_indices: np.ndarray) -> list[PartSelection]:
    plan = catalog.read_plan(row_indices)
    indices_by_part = group_by_part(plan)
    manifests = get_part_manifests(catalog, list(indices_by_part))
    return [
        PartSelection(manifest, plan[output_indices, POSITION_COLUMN], output_indices)
        for manifest, output_indices in zip(manifests, indices_by_part.values(), strict=True)
    ]


def count_selected_rows(selections: Sequence[PartSelection]) -> int:
    return sum(len(selection.output_indices) for selection in selections)


def map_in_threads[Item, Result](
    storage: Storage, function: Callable[[Item], Result], items: Sequence[Item], bytes_per_item: int
) -> list[Result]:
    """Use as many threads as torch does, unless the items are so small that threads would only contend for the GIL."""
    import torch

    compute_thread_count = torch.get_num_threads() if bytes_per_item >= MIN_THREADED_BYTES else 1
    thread_count = min(len(items), max(storage.concurrent_read_count, compute_thread_count))
    if thread_count <= 1:
        return list(map(function, items))
    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(function, items))


def estimate_layer_bytes(selections: Sequence[PartSelection], array_name: str) -> int:
    """Return the size of one layer of the first selected part."""
    if not selections:
        return 0
    array = selections[0].manifest.arrays[array_name]
    return array.shard_bytes // array.shape[0]
