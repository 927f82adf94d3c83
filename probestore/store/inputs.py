"""The user's columns. A row group holds their original values, and column updates add or replace columns."""

import numpy as np
import pyarrow as pa

from probestore.data.cells import decode_column
from probestore.data.tables import concatenate_column, concatenate_tables, join_columns
from probestore.store.catalog import Catalog
from probestore.store.format import (
    COLUMN_UPDATE_KIND,
    INPUTS_ARRAY,
    WINDOWS_ARRAY,
    ColumnUpdateAttributes,
    format_manifest_name,
)
from probestore.store.manifests import ArrayPayload, Manifest, commit_manifest, parse_manifest_numbers
from probestore.store.windows import index_documents, repeat_documents


def encode_table(table: pa.Table) -> ArrayPayload:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table, max_chunksize=1 << 16)
    return ArrayPayload(np.frombuffer(sink.getvalue(), np.uint8))


def read_inputs(catalog: Catalog) -> pa.Table:
    """A row for each row of the store. A window has its document's."""
    table = concatenate_tables([read_row_group_inputs(catalog, index) for index in range(catalog.row_group_count)])
    if not catalog.metadata.settings.window or not len(table):
        return table
    tables, start = [], 0
    for manifest in catalog.row_groups:
        documents = table.slice(start, manifest.row_group.input_row_count)
        tables.append(repeat_documents(documents, index_documents(manifest.open_layer(WINDOWS_ARRAY).read_all())))
        start += len(documents)
    return pa.concat_tables(tables)


def commit_column_update(
    catalog: Catalog, row_group_index: int, table: pa.Table, min_number: int, ends_source: bool = False
) -> int:
    """Record `table` as columns of the row group's first rows. Return the update's number, `min_number` or higher."""
    numbers = parse_manifest_numbers([manifest.name for manifest in catalog.column_updates], COLUMN_UPDATE_KIND)
    attempt_id = catalog.get_row_group(row_group_index).attempt_id
    attributes = ColumnUpdateAttributes(attempt_id, table.column_names, ends_source).to_json()
    payloads = {INPUTS_ARRAY: encode_table(table)}
    number = max(min_number, max(numbers, default=-1) + 1)
    while True:  # skips those committed since the snapshot
        name = format_manifest_name(COLUMN_UPDATE_KIND, number)
        if commit_manifest(catalog.storage, name, attributes, payloads).is_committed_attempt:
            return number
        number += 1


def find_changed_columns(catalog: Catalog, row_group_index: int, table: pa.Table) -> list[str]:
    """The columns of `table` that differ from those stored for the row group's first rows."""
    stored = read_row_group_inputs(catalog, row_group_index).slice(0, len(table))
    return [name for name in table.column_names if not _is_column_stored(table, stored, name)]


def find_changed_cells(catalog: Catalog, row_group_index: int, table: pa.Table, start: int = 0) -> dict[int, str]:
    """Map each row of `table` that differs from the row group's, counted from `start`, to a differing column.

    A column that `table` lacks counts as empty, unless a column update added it.
    """
    changed: dict[int, str] = {}
    stored = read_row_group_inputs(catalog, row_group_index).slice(start, len(table))
    for name in dict.fromkeys([*table.column_names, *catalog.get_row_group(row_group_index).row_group.column_names]):
        if name in table.column_names and _is_column_stored(table, stored, name):
            continue
        columns = (
            decode_column(source, name, None) if name in source.column_names else [None] * len(source)
            for source in (table, stored)
        )
        for row_index, (cell, stored_cell) in enumerate(zip(*columns, strict=True)):
            if not _is_same_value(cell, stored_cell):
                changed.setdefault(row_index, name)
    return changed


def _is_same_value(first: object, second: object) -> bool:
    """Equal as JSON values: 3 is 3.0 and key order is ignored, but true is not 1."""
    return (first == second and isinstance(first, bool) == isinstance(second, bool)) or repr(first) == repr(second)


def _read_table(manifest: Manifest) -> pa.Table:
    return pa.ipc.open_stream(pa.py_buffer(manifest.open_layer(INPUTS_ARRAY).read_all())).read_all()


def read_row_group_inputs(catalog: Catalog, row_group_index: int) -> pa.Table:
    table = _read_table(catalog.get_row_group(row_group_index))
    for manifest in catalog.column_updates:
        if manifest.column_update.row_group_attempt_id == catalog.get_row_group(row_group_index).attempt_id:
            update = _read_table(manifest)
            columns = [table.select([name]) for name in table.column_names]
            columns += [concatenate_column([update, table.slice(len(update))], name) for name in update.column_names]
            table = join_columns(columns)
    return table


def _is_column_stored(table: pa.Table, stored: pa.Table, name: str) -> bool:
    if name not in stored.column_names:
        return False
    if table.field(name).equals(stored.field(name), check_metadata=True) and table[name].equals(stored[name]):
        return True
    # Representations, because 1 == 1.0 == True and NaN != NaN.
    cell_pairs = zip(decode_column(table, name), decode_column(stored, name), strict=True)
    return all(repr(cell) == repr(stored_cell) for cell, stored_cell in cell_pairs)
