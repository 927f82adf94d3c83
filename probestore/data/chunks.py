"""Chunks: short runs of consecutive rows from one source, which every reader yields."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from probestore.data.row_sizes import measure_arrow_rows, measure_value
from probestore.data.tables import build_table_from_records, concatenate_tables, convert_to_record

CHUNK_BYTES = 1 << 20
CHUNK_ROWS = 4096


@dataclass(eq=False)
class Chunk(ABC):
    """`positions` are the rows' line numbers or row indices, as `position_unit` says, in the file at `path`.

    `progress` is the fraction of the input that precedes the first row, and that which precedes the next chunk.
    """

    positions: NDArray[np.int64]
    position_unit: str = field(default="row", kw_only=True)
    path: str = field(default="", kw_only=True)
    progress: tuple[float, float] | None = field(default=None, kw_only=True)

    encoding_name: ClassVar[str]  # tells the subclasses apart in a hash

    def __len__(self) -> int:
        return len(self.positions)

    def get_location(self, index: int) -> str:
        return f"{self.path}, {self.position_unit} {self.positions[index]}" if self.path else ""

    def slice(self, start: int, stop: int) -> Self:
        if start == 0 and stop >= len(self):
            return self
        chunk = replace(self, positions=self.positions[start:stop], **self._slice_fields(start, stop))
        if self.progress:
            first_fraction, last_fraction = np.interp([start, stop], [0, len(self)], self.progress).tolist()
            chunk.progress = first_fraction, last_fraction
        return chunk

    @abstractmethod
    def _slice_fields(self, start: int, stop: int) -> dict[str, Any]: ...

    @abstractmethod
    def measure_rows(self) -> NDArray[np.int64]:
        """Each row's size in bytes, which depends on that row alone."""

    @abstractmethod
    def update_hash(self, digest: Any) -> None: ...

    @classmethod
    @abstractmethod
    def parse(cls, chunks: Sequence[Self]) -> pa.Table: ...


@dataclass(eq=False)
class TableChunk(Chunk):
    """Rows that are already parsed. Without `row_sizes`, their sizes are measured in Arrow."""

    table: pa.Table
    row_sizes: NDArray[np.int64] | None = None

    encoding_name = "arrow"

    def _slice_fields(self, start: int, stop: int) -> dict[str, Any]:
        row_sizes = None if self.row_sizes is None else self.row_sizes[start:stop]
        return {"table": self.table.slice(start, stop - start), "row_sizes": row_sizes}

    def measure_rows(self) -> NDArray[np.int64]:
        return measure_arrow_rows(self.table) if self.row_sizes is None else self.row_sizes

    def update_hash(self, digest: Any) -> None:
        digest.update(self._serialize_table())

    @classmethod
    def parse(cls, chunks: Sequence[Self]) -> pa.Table:
        return concatenate_tables([chunk.table for chunk in chunks])

    def _serialize_table(self) -> pa.Buffer:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self.table.schema) as writer:
            writer.write_table(self.table)
        return sink.getvalue()

    def __getstate__(self) -> dict[str, Any]:
        # Arrow pickles a slice with all the buffers of its parent, which may be the whole input.
        return vars(self) | {"table": self._serialize_table()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, table=pa.ipc.open_stream(state["table"]).read_all())


def parse_chunks(chunks: Iterable[Chunk]) -> pa.Table:
    runs = (list(run) for _, run in itertools.groupby(chunks, type))
    return concatenate_tables([run[0].parse(run) for run in runs])


def limit_chunks(chunks: Iterable[Chunk], limit: int | None) -> Iterator[Chunk]:
    """The first `limit` rows, consuming no more of `chunks` than needed."""
    row_count = 0
    for chunk in chunks:
        yield chunk if limit is None else chunk.slice(0, limit - row_count)
        row_count += len(chunk)
        if limit is not None and row_count >= limit:
            return


def chunk_tables(tables: Iterable[pa.Table], total_rows: int | None = None) -> Iterator[Chunk]:
    """A chunk for each of `tables` that has rows. They have `total_rows` rows in all, where that is known."""
    start = 0
    for table in filter(len, tables):
        stop = start + len(table)
        yield TableChunk(np.arange(start, stop), table, progress=_compute_progress(start, stop, total_rows))
        start = stop


def chunk_items(items: Iterable[object], total_rows: int | None = None) -> Iterator[Chunk]:
    """Chunks of dicts, strings or chats. They are measured as Python values: an Arrow type depends on other rows."""
    records = (convert_to_record(item, f"row {index} (counting from 0)") for index, item in enumerate(items))
    batch: list[Mapping[str, Any]]
    start = 0
    for batch, sizes in batch_by_size(records, measure_value):
        stop = start + len(batch)
        progress = _compute_progress(start, stop, total_rows)
        yield TableChunk(np.arange(start, stop), build_table_from_records(batch), np.array(sizes), progress=progress)
        start = stop


def batch_by_size[T](items: Iterable[T], measure: Callable[[T], int]) -> Iterator[tuple[list[T], list[int]]]:
    """Batches of a chunk's size, with each item's size. If `items` raises, the items before that are yielded first."""
    batch: list[T] = []
    sizes: list[int] = []
    byte_count = 0
    try:
        for item in items:
            sizes.append(measure(item))
            batch.append(item)
            byte_count += sizes[-1]
            if byte_count >= CHUNK_BYTES or len(batch) == CHUNK_ROWS:
                yield batch, sizes
                batch, sizes, byte_count = [], [], 0
    except Exception:
        if batch:
            yield batch, sizes
        raise
    if batch:
        yield batch, sizes


def _compute_progress(start: int, stop: int, total_rows: int | None) -> tuple[float, float] | None:
    return (start / total_rows, stop / total_rows) if total_rows else None
