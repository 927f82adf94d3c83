"""Reading a store whose rows are windows of longer documents."""

import numpy as np
import pyarrow as pa

from probestore.store.catalog import Catalog
from probestore.store.format import DOCUMENT_COLUMN, WINDOW_START_COLUMN, WINDOWS_ARRAY


def read_windows(catalog: Catalog) -> np.ndarray:
    """For each row: its document's index, its start in that document, and the document's hash."""
    arrays = (manifest.open_layer(WINDOWS_ARRAY).read_all() for manifest in catalog.row_groups)
    return np.concatenate([np.empty((0, 3), np.int64), *arrays])


def add_window_columns(records: pa.Table, catalog: Catalog) -> pa.Table:
    """Add `document_index` and `window_start` to the records of all rows, if the store has windows."""
    if not catalog.metadata.settings.window:
        return records
    windows = read_windows(catalog)
    records = records.append_column("document_index", pa.array(windows[:, DOCUMENT_COLUMN]))
    return records.append_column("window_start", pa.array(windows[:, WINDOW_START_COLUMN]))


def count_documents(catalog: Catalog) -> int:
    """One more than the last row's document index."""
    if not catalog.row_group_count:
        return 0
    return (
        int(
            catalog.get_row_group(catalog.row_group_count - 1).open_layer(WINDOWS_ARRAY).read_all()[-1, DOCUMENT_COLUMN]
        )
        + 1
    )


def index_documents(windows: np.ndarray) -> np.ndarray:
    """For each window of a row group, the index of its document among that group's inputs."""
    document_indices = windows[:, DOCUMENT_COLUMN]
    return np.cumsum(np.diff(document_indices, prepend=document_indices[:1]) != 0)


def repeat_documents(documents: pa.Table, indices: np.ndarray) -> pa.Table:
    """`documents.take(indices)`, with each variable-width column as a dictionary, so that its cells are not copied."""
    fields, columns = [], []
    for field, column in zip(documents.schema, documents.columns, strict=True):
        if pa.types.is_primitive(field.type) or pa.types.is_dictionary(field.type):
            repeated = column.take(indices)
        else:
            repeated = pa.DictionaryArray.from_arrays(indices.astype(np.int32), column.combine_chunks())
        fields.append(field.with_type(repeated.type))
        columns.append(repeated)
    return pa.table(columns, schema=pa.schema(fields))
