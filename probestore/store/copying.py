"""Copying stores: a subset of their rows, layers and hook points, in any dtype, merged into one."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple

import numpy as np

from probestore.config import StoreDtype
from probestore.errors import InvalidInputError
from probestore.layers import LayerChoice
from probestore.progress import show_progress
from probestore.store.append import RowGroupPlan
from probestore.store.catalog import Catalog, group_by_part
from probestore.store.copy_settings import CopyOptions, resolve_copy_settings
from probestore.store.format import (
    DOCUMENT_COLUMN,
    LAST_TOKEN_ARRAY,
    POSITION_COLUMN,
    PROMPT_HASH_COLUMN,
    WINDOWS_ARRAY,
    PartSpec,
    format_array_name,
)
from probestore.store.inputs import read_row_group_inputs
from probestore.store.manifests import Manifest
from probestore.store.part_copy import read_part_subset
from probestore.store.reader import Store
from probestore.store.selection import RowSelector, get_part_manifests, resolve_rows
from probestore.store.storage import open_storage
from probestore.store.windows import count_documents, index_documents
from probestore.store.writer import StoreWriter

type StoreSource = Store | str | os.PathLike[str]

CONCURRENT_PART_COUNT = 2  # One is read while the other is written.


class _SelectedRowGroup(NamedTuple):
    """A source's row group, and its selected rows, counted from its first. It becomes one row group of the copy."""

    source_number: int
    catalog: Catalog
    row_group_index: int
    rows: np.ndarray

    def read_plan(self) -> np.ndarray:
        return self.catalog.read_row_group_plan(self.row_group_index)[self.rows]


def copy(
    stores: StoreSource | Sequence[StoreSource],
    out: str | os.PathLike[str],
    *,
    layers: LayerChoice | None = None,
    hook_points: str | Sequence[str] | None = None,
    rows: RowSelector | str = None,
    tokens: Literal["all", "last"] | None = None,
    store_dtype: StoreDtype | None = None,
) -> Store:
    """Copy a subset of a store, change its dtype, or merge stores. Call it again to resume. No source is changed.

    Args:
        stores: A finished store or its location, or a list of them, whose rows follow one another.
        out: The new store: a directory or an s3:// address.
        layers: As for `harvest`. This and the following default to all that is stored.
        hook_points: A list, or names separated by commas.
        rows: A slice, increasing row indices, a mask, or text such as "0-99,250", over the rows of all `stores`.
        tokens: "last" keeps only each prompt's last token.
        store_dtype: "bfloat16", "float16", "float32" or "int8".

    Returns:
        The copy.

    Raises:
        InvalidInputError: A source is unfinished or lacks what is selected, the sources' settings differ, or `out`
            is in a source or holds anything but this copy.
        ModelMismatchError: The sources have different models.
        CorruptStoreError: A source's data is missing or fails its checksum.

    Example:
        >>> probestore.copy("acts.zarr", "layer-12.zarr", layers=12, tokens="last")
    """
    sources = load_sources([stores] if isinstance(stores, Store | str | os.PathLike) else stores, out)
    row_count = sum(source.row_count for source in sources)
    row_indices = _resolve_copied_rows(rows, row_count)
    keeps_row_indices = len(sources) == 1 and len(row_indices) == row_count
    settings = resolve_copy_settings(sources, CopyOptions(layers, hook_points, tokens, store_dtype), keeps_row_indices)
    digest = hashlib.sha256(repr([(source.metadata.id, source.row_count) for source in sources]).encode())
    digest.update(row_indices.astype("<i8", copy=False))
    copy_hash, writer, first = digest.hexdigest()[:32], StoreWriter(out), sources[0].metadata
    if writer.metadata is None:
        prefixes = zip(*(source.metadata.prefix_ids for source in sources), strict=False)
        prefix_length = [*(len(set(ids)) == 1 for ids in prefixes), False].index(False)
        writer.create(settings, first.model, first.prefix_ids[:prefix_length], first.rendering_version, copy_hash)
    if writer.catalog.metadata.copy_hash != copy_hash:
        raise InvalidInputError(
            f"out {writer.location} holds a store that is not a copy of these stores and rows, and is left as it is"
        )
    if differences := settings.find_differences(writer.catalog.metadata.settings):
        raise InvalidInputError(
            f"out {writer.location} was copied with other settings, and is left as it is; "
            f"what differs: {', '.join(differences)}"
        )
    row_groups = list(_select_row_groups(sources, row_indices))
    with writer.hold_lease():
        writer.refresh()
        _plan_row_groups(writer, row_groups)
        _copy_parts(writer, row_groups)
    return writer.finish()


def load_sources(stores: Sequence[StoreSource], out: str | os.PathLike[str]) -> list[Catalog]:
    """Raise unless the stores are finished and distinct, and `out` is outside them all."""

    def resolve_location(location: str) -> str:
        return (location if location.startswith("s3://") else os.path.realpath(location)).rstrip("/") + "/"

    if not stores:
        raise InvalidInputError("stores is empty: name at least one store")
    sources = [Catalog.load(open_storage(store.location if isinstance(store, Store) else store)) for store in stores]
    output_location, seen_locations = open_storage(out).location, set()
    for source in sources:
        name, location = source.storage.location, resolve_location(source.storage.location)
        if resolve_location(output_location).startswith(location):
            raise InvalidInputError(f"out {output_location} must be outside the source {name}, which is never changed")
        if location in seen_locations:
            raise InvalidInputError(f"stores names {name} twice")
        if not source.is_finished:
            raise InvalidInputError(f"{name} is unfinished: first run the command that made it again")
        seen_locations.add(location)
    return sources


def _resolve_copied_rows(rows: RowSelector | str, row_count: int) -> np.ndarray:
    if isinstance(rows, str):
        matches = [re.fullmatch(r"\s*([0-9]+)\s*(?:-\s*([0-9]+)\s*)?", item) for item in rows.split(",")]
        ranges = [(int(match[1]), int(match[2] or match[1])) for match in matches if match]
        if len(ranges) < len(matches) or any(not first <= last < row_count for first, last in ranges):
            raise InvalidInputError(
                f"rows must be indices and inclusive ranges from 0 to {row_count - 1}, as in '0-99,250', not {rows!r}"
            )
        rows = np.concatenate([np.arange(first, last + 1) for first, last in ranges])
    row_indices = resolve_rows(rows, row_count)
    if not len(row_indices):
        raise InvalidInputError("rows selects no row")
    if len(unordered := np.flatnonzero(np.diff(row_indices) <= 0)):
        previous, following = row_indices[unordered[0] : unordered[0] + 2]
        raise InvalidInputError(f"rows must increase, because a copy keeps their order: {following} follows {previous}")
    return row_indices


def _select_row_groups(sources: Sequence[Catalog], row_indices: np.ndarray) -> Iterator[_SelectedRowGroup]:
    first_row = 0
    for source_number, catalog in enumerate(sources):
        for index in range(catalog.row_group_count):
            stop = first_row + len(catalog.get_row_range(index))
            if len(rows := row_indices[slice(*row_indices.searchsorted([first_row, stop]))]):
                yield _SelectedRowGroup(source_number, catalog, index, rows - first_row)
            first_row = stop


def _plan_row_groups(writer: StoreWriter, row_groups: Sequence[_SelectedRowGroup]) -> None:
    """All are committed before any part, so that an interrupted copy is always unfinished."""
    first_indices: dict[tuple[int, int], int] = {}  # by store and input file
    document_offsets: dict[int, int] = {}
    for index, selected in enumerate(row_groups):
        (manifest,) = selected.catalog.get_row_groups([selected.row_group_index])
        source_index = first_indices.setdefault((selected.source_number, manifest.row_group.source_index), index)
        if WINDOWS_ARRAY in manifest.arrays and selected.source_number not in document_offsets:
            earlier_catalogs = {group.source_number: group.catalog for group in row_groups[:index]}
            document_offsets[selected.source_number] = sum(map(count_documents, earlier_catalogs.values()))
        if index == writer.catalog.row_group_count:
            # A stored index is the plan's plus the number of documents that the copy already has.
            offset = document_offsets.get(selected.source_number)
            offset = 0 if offset is None else offset - count_documents(writer.catalog)
            writer.add_row_group(_build_plan(selected, manifest, offset), source_index)


def _build_plan(selected: _SelectedRowGroup, manifest: Manifest, document_offset: int) -> RowGroupPlan:
    plan, windows, input_rows = selected.read_plan(), None, selected.rows
    if WINDOWS_ARRAY in manifest.arrays:
        all_windows = manifest.open_layer(WINDOWS_ARRAY).read_all()
        windows, input_rows = all_windows[selected.rows], np.unique(index_documents(all_windows)[selected.rows])
        windows[:, DOCUMENT_COLUMN] += document_offset
    inputs = read_row_group_inputs(selected.catalog, selected.row_group_index).take(input_rows)
    rows_by_part = group_by_part(plan)
    token_counts = [
        part.estimated_token_count * len(rows_by_part[part.number]) // part.row_count
        for part in selected.catalog.get_parts(list(rows_by_part))
    ]
    return RowGroupPlan.build(plan[:, PROMPT_HASH_COLUMN], inputs, list(rows_by_part.values()), token_counts, windows)


def _copy_parts(writer: StoreWriter, row_groups: Sequence[_SelectedRowGroup]) -> None:
    catalog = writer.catalog
    missing_numbers = catalog.missing_part_numbers

    def copy_part(source: Catalog, part_number: int, rows: np.ndarray, part: PartSpec) -> None:
        (manifest,) = get_part_manifests(source, [part_number])
        is_compressed = manifest.arrays[
            format_array_name(LAST_TOKEN_ARRAY, catalog.metadata.settings.hook_points[0])
        ].is_compressed
        data = read_part_subset(manifest, rows, source.metadata.settings, catalog.metadata)
        writer.create_part_writer(is_compressed).commit_part(part, data)

    with (
        show_progress("Copying", catalog.part_count, "parts", catalog.part_count - len(missing_numbers)) as advance,
        ThreadPoolExecutor(CONCURRENT_PART_COUNT) as pool,
    ):
        for selected, manifest in zip(row_groups, catalog.row_groups, strict=False):
            plan = selected.read_plan()
            tasks = [
                (selected.catalog, part_number, plan[rows, POSITION_COLUMN], part)
                for (part_number, rows), part in zip(group_by_part(plan).items(), manifest.row_group.parts, strict=True)
                if part.number in missing_numbers
            ]
            for _ in pool.map(lambda task: copy_part(*task), tasks):
                advance(1)
