"""Compares input rows with stored ones, one group at a time.

A source is one file's rows: the row group that it began with, and those that continue it.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
import pyarrow as pa

from probestore.errors import InvalidInputError
from probestore.store.catalog import Catalog
from probestore.store.format import DOCUMENT_HASH_COLUMN, PLAN_ARRAY, PROMPT_HASH_COLUMN, WINDOWS_ARRAY
from probestore.store.inputs import find_changed_cells
from probestore.store.windows import index_documents

OnConflict = Literal["error", "new-rows", "update-columns"]


class InputRows(Protocol):
    """Consecutive input rows. `locate_errors` adds the file and line to an error that names one of them."""

    @property
    def first_row(self) -> int: ...
    @property
    def row_count(self) -> int: ...
    @property
    def prompt_hashes(self) -> np.ndarray: ...
    @property
    def inputs(self) -> pa.Table: ...
    def locate_errors(self) -> AbstractContextManager[None]: ...


@dataclass(frozen=True)
class _Difference:
    input_row_index: int
    store_row_index: int
    column_name: str | None  # None if the prompt differs


@dataclass
class _Comparison:
    """The input rows so far against one source, over their common length."""

    row_group_indices: list[int]
    source_row_count: int
    equal_prompt_count: int = 0
    changed_prompt_count: int = 0
    changed_row_count: int = 0  # the rows with a changed cell
    changed_prompt: _Difference | None = None  # the first
    changed_cell: _Difference | None = None

    def add_rows(self, catalog: Catalog, rows: InputRows) -> None:
        overlaps, stored_start = [], 0
        for index in self.row_group_indices:
            stored_stop = stored_start + catalog.get_row_group(index).row_group.input_row_count
            start, stop = max(stored_start, rows.first_row), min(stored_stop, rows.first_row + rows.row_count)
            if start < stop:
                overlaps.append((index, start - stored_start, start - rows.first_row, stop - start))
            stored_start = stored_stop
        for index, stored_offset, offset, count in overlaps:
            stored_hashes, store_rows = (values[stored_offset:] for values in _read_input_rows(catalog, index))
            changed = np.flatnonzero(stored_hashes[:count] != rows.prompt_hashes[offset : offset + count])
            self.changed_prompt_count += len(changed)
            self.equal_prompt_count += count - len(changed)
            if len(changed) and not self.changed_prompt:
                self.changed_prompt = _Difference(
                    rows.first_row + offset + int(changed[0]), store_rows[changed[0]], None
                )
        for index, stored_offset, offset, count in overlaps if self.is_similar else ():
            cells = find_changed_cells(catalog, index, rows.inputs.slice(offset, count), stored_offset)
            self.changed_row_count += len(cells)
            if cells and not self.changed_cell:
                first, store_rows = min(cells), _read_input_rows(catalog, index)[1][stored_offset:]
                self.changed_cell = _Difference(rows.first_row + offset + first, store_rows[first], cells[first])

    @property
    def is_similar(self) -> bool:
        return self.changed_prompt_count < self.equal_prompt_count

    @property
    def sort_key(self) -> tuple[int, int]:
        """The most equal prompts first, then the fewest changed rows."""
        return -self.equal_prompt_count, self.changed_row_count


def list_source_row_groups(catalog: Catalog) -> dict[int | None, list[int]]:
    row_groups_by_source: dict[int | None, list[int]] = {}
    for index, manifest in enumerate(catalog.row_groups):
        row_groups_by_source.setdefault(manifest.row_group.source_index, []).append(index)
    return row_groups_by_source


def choose_source(catalog: Catalog, groups: Iterable[InputRows], on_conflict: OnConflict) -> int | None:
    """With `append`: rows that equal a source's continue it, so an interrupted append never doubles its rows.

    Rows that only resemble a source's, with most prompts equal by position, are a conflict. Any others are new, and
    give None. It reads `groups` only until later rows can change the result to nothing but a conflict.
    """
    comparisons = [
        _Comparison(indices, sum(catalog.get_row_group(index).row_group.input_row_count for index in indices))
        for indices in list_source_row_groups(catalog).values()
    ]
    for rows in groups if comparisons else ():
        for comparison in comparisons:
            comparison.add_rows(catalog, rows)
        comparisons = sorted((item for item in comparisons if item.is_similar), key=lambda item: item.sort_key)
        candidates = [
            comparison
            for comparison in comparisons
            if not comparison.changed_prompt and (on_conflict == "update-columns" or not comparison.changed_cell)
        ]
        if not candidates:
            if comparisons and on_conflict != "new-rows":
                _raise_conflict(catalog, rows, comparisons[0].changed_prompt or comparisons[0].changed_cell)
            return None
        is_past_sources = all(item.source_row_count <= rows.first_row + rows.row_count for item in candidates)
        if is_past_sources or (len(candidates) == 1 and on_conflict != "new-rows"):
            break
    if not comparisons:
        return None
    best, *others = candidates
    if others and best.changed_cell and best.sort_key == others[0].sort_key:
        first_rows = [catalog.get_row_group(item.row_group_indices[0]).row_group.first_row for item in candidates]
        raise InvalidInputError(
            f"--on-conflict update-columns is ambiguous: the files stored from row {first_rows[0]} "
            f"and from row {first_rows[1]} of {catalog.storage.location} match these rows "
            "equally well; to correct columns, pass all of the store's rows in order, without --append"
        )
    return catalog.get_row_group(best.row_group_indices[0]).row_group.source_index


def validate_prompts(catalog: Catalog, row_group_index: int, rows: InputRows, append: bool) -> None:
    """Raise InvalidInputError unless `rows` have the prompts of the row group's first input rows."""
    stored_hashes, store_rows = _read_input_rows(catalog, row_group_index)
    changed = np.flatnonzero(stored_hashes[: rows.row_count] != rows.prompt_hashes)
    if not len(changed):
        return
    if append:
        _raise_conflict(catalog, rows, _Difference(rows.first_row + int(changed[0]), store_rows[changed[0]], None))
    other_rows_clause = f", nor are {len(changed) - 1:,} more" if len(changed) > 1 else ""
    with rows.locate_errors():
        raise InvalidInputError(
            f"the prompt of row {rows.first_row + changed[0]} (counted from 0) is not the one stored in "
            f"{catalog.storage.location}{other_rows_clause}: harvest into another directory, "
            "or pass --append to add these rows after the stored ones"
        )


def validate_cells(catalog: Catalog, row_group_index: int, rows: InputRows) -> None:
    """Raise InvalidInputError unless `rows` equal the row group's first input rows in every column."""
    if cells := find_changed_cells(catalog, row_group_index, rows.inputs):
        first, (_, store_rows) = min(cells), _read_input_rows(catalog, row_group_index)
        _raise_conflict(catalog, rows, _Difference(rows.first_row + first, store_rows[first], cells[first]))


def _read_input_rows(catalog: Catalog, row_group_index: int) -> tuple[np.ndarray, np.ndarray]:
    """For each input row of a row group: its prompt's hash, and its first row in the store."""
    manifest = catalog.get_row_group(row_group_index)
    if WINDOWS_ARRAY not in manifest.arrays:
        hashes = manifest.open_layer(PLAN_ARRAY).read_all()[:, PROMPT_HASH_COLUMN]
        return hashes, manifest.row_group.first_row + np.arange(len(hashes))
    windows = manifest.open_layer(WINDOWS_ARRAY).read_all()
    _, first_windows = np.unique(index_documents(windows), return_index=True)
    return windows[first_windows, DOCUMENT_HASH_COLUMN], manifest.row_group.first_row + first_windows


def _raise_conflict(catalog: Catalog, rows: InputRows, difference: _Difference | None) -> None:
    assert difference
    if difference.column_name is None:
        subject = "its prompt"
        update_advice = "--on-conflict update-columns corrects columns, but only where every prompt is unchanged"
    else:
        subject = f"column {difference.column_name!r}"
        update_advice = "pass --on-conflict update-columns if they correct that file's columns"
    with rows.locate_errors():
        raise InvalidInputError(
            f"these rows resemble a file in {catalog.storage.location}, but row {difference.input_row_index} "
            f"(counted from 0) differs from stored row {difference.store_row_index} in {subject}: "
            f"pass --on-conflict new-rows to add them all as new rows; {update_advice} (in Python, on_conflict=)"
        )
