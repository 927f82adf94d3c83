"""Reads any source of rows as chunks."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from probestore.data.chunks import Chunk, chunk_items, chunk_tables, limit_chunks
from probestore.data.columns import KeyValueOptions, parse_key_values
from probestore.data.tables import (
    build_table_from_columns,
    build_table_from_items,
    check_column_count,
    join_columns,
    replace_class_indices,
)
from probestore.errors import InvalidInputError

if TYPE_CHECKING:
    from probestore.data.options import ReadOptions
    from probestore.data.paths import InputFile

type DataSource = str | os.PathLike[str] | pa.Table | Iterable[Any]

DATASET_BATCH_ROWS = 512
TABLE_BATCH_ROWS = 65_536


def iterate_chunks(
    source: DataSource, limit: int | None, options: KeyValueOptions, is_streamed: bool = True
) -> Iterator[Chunk]:
    """The first `limit` rows of `source`, of which there must be at least one.

    Unless `is_streamed`, rows given as Python values are converted at once, which is faster.
    """
    if limit is not None and limit < 1:
        raise InvalidInputError(f"limit must be at least 1, not {limit}")
    source, paths = detect_paths(source)
    if paths:
        # Rows given in Python, as a guard's requests are, need none of the file readers.
        from probestore.data.files import iterate_file_chunks

        chunks = iterate_file_chunks(*resolve_files(paths, options))
    else:
        chunks = _chunk_python_source(source, limit, is_streamed)
    is_empty = True
    for chunk in limit_chunks(chunks, limit):
        is_empty = False
        yield chunk
    if is_empty:
        raise InvalidInputError(f"{', '.join(paths)[:300]}: " * bool(paths) + "there are no rows")


def detect_paths(source: DataSource) -> tuple[DataSource, list[str]]:
    """`source`, unconsumed, and its paths. It has some if it is a path, or a collection that starts with a `Path`."""
    if isinstance(source, str | os.PathLike):
        return source, [os.fspath(source)]
    if not isinstance(source, list | tuple | Iterator):
        return source, []
    first_items = list(itertools.islice(source, 1))
    if is_iterator := isinstance(source, Iterator):
        source = itertools.chain(first_items, source)
    if not first_items or not isinstance(first_items[0], os.PathLike):
        return source, []
    if is_iterator:
        raise InvalidInputError("an iterator of paths has no stable order: pass sorted(paths), or a glob pattern")
    for index, item in enumerate(source):
        if not isinstance(item, str | os.PathLike):
            raise InvalidInputError(f"item 0 of the source is a path, but item {index} is {repr(item)[:40]}")
    return source, list(map(os.fspath, source))


def resolve_files(paths: list[str], options: KeyValueOptions) -> tuple["list[InputFile]", "ReadOptions"]:  # noqa: UP037
    from probestore.data.options import ReadOptions
    from probestore.data.paths import resolve_paths

    read_options = ReadOptions.parse(parse_key_values(options, "--read"), "--read")
    return resolve_paths(paths, read_options.format), read_options


def _chunk_python_source(source: Any, limit: int | None, is_streamed: bool) -> Iterator[Chunk]:
    library = type(source).__module__.partition(".")[0]
    if library == "datasets" and hasattr(source, "features"):
        if source.features is not None:
            return _chunk_dataset(source, limit)
        source = source.with_format(None)  # a stream with no schema, for whose batches Arrow would infer types
    elif (table := _convert_columns(source, library, limit)) is not None:
        starts = range(0, len(table), TABLE_BATCH_ROWS)
        return chunk_tables((table.slice(start, TABLE_BATCH_ROWS) for start in starts), len(table))
    if not isinstance(source, Iterable):
        raise InvalidInputError(f"rows must be a file, a list, a table or a dataset, not {type(source).__name__}")
    items = itertools.islice(source, limit)
    if not is_streamed:
        return chunk_tables([build_table_from_items(items)])
    return chunk_items(items, len(source) if isinstance(source, Sized) else None)


def _convert_columns(source: Any, library: str, limit: int | None) -> pa.Table | None:
    """The table of a source that holds columns, or None for any other."""
    if library == "pandas" and source.ndim == 2:
        return _convert_data_frame(source.iloc[:limit])
    if hasattr(source, "__arrow_c_stream__") and hasattr(source, "columns"):
        return pa.table(source)
    if not isinstance(source, Mapping):
        return None
    if library == "datasets":
        raise InvalidInputError(f"choose one split of the dataset: {', '.join(map(str, source))}")
    if any(isinstance(cells, str | Mapping) or not isinstance(cells, Iterable) for cells in source.values()):
        raise InvalidInputError("a dict is read as columns, each a list: put a single row in a list, as [row]")
    return build_table_from_columns({name: list(cells) for name, cells in source.items()})


def _convert_data_frame(frame: Any) -> pa.Table:
    """Through Python values, unless a column has an Arrow dtype: Arrow would infer one type for mixed cells."""
    if not frame.columns.is_unique:
        raise InvalidInputError(f"two columns are named {frame.columns[frame.columns.duplicated()][0]!r}")
    check_column_count(len(frame.columns))
    return join_columns(
        pa.table({str(name): pa.array(series)})
        if hasattr(series.dtype, "pyarrow_dtype")
        else build_table_from_columns({name: series.astype(object).where(series.notna(), None).tolist()})
        for name, series in frame.items()
    )


def _chunk_dataset(dataset: Any, limit: int | None) -> Iterator[Chunk]:
    class_names = {name: feature.names for name, feature in dataset.features.items() if hasattr(feature, "names")}
    tables = dataset.with_format("arrow").iter(batch_size=min(limit or DATASET_BATCH_ROWS, DATASET_BATCH_ROWS))
    total_rows = len(dataset) if isinstance(dataset, Sized) else None
    return chunk_tables((replace_class_indices(table, class_names) for table in tables), total_rows)
