"""Streams any source as row groups of bounded size."""

import functools
import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import xxhash

from probestore.data.chunks import Chunk, parse_chunks
from probestore.data.columns import KeyValueOptions, parse_key_values
from probestore.data.rows import alias_columns
from probestore.data.sources import DataSource, iterate_chunks
from probestore.errors import InvalidInputError

MAX_GROUP_BYTES = 32 << 20
MAX_GROUP_ROWS = 100_000

_ROW_REFERENCE = re.compile(r"\brows? (\d+)(?:, \d+| and \d+| more)* \(count(?:ing|ed) from 0\)")


@dataclass(frozen=True, eq=False)
class RowGroup:
    """Consecutive input rows, from row `first_row` on. It is picklable, and parses JSON Lines and text only in `read`.

    `is_full` is true if a size bound ended the group, so that more rows may follow. `estimated_total_rows` is for the
    whole input, and is None for an iterator of unknown length.
    """

    index: int
    first_row: int
    row_count: int
    byte_count: int
    is_full: bool
    estimated_total_rows: int | None
    chunks: tuple[Chunk, ...]
    aliases: Mapping[str, object]

    @functools.cached_property
    def content_hash(self) -> str:
        """Groups with equal hashes have equal rows and aliases. Equal rows may have different hashes."""
        digest = hashlib.sha256(repr([(alias, str(name)) for alias, name in self.aliases.items()]).encode())
        for encoding_name, chunks in itertools.groupby(self.chunks, lambda chunk: chunk.encoding_name):
            data_digest = xxhash.xxh3_128()
            for chunk in chunks:
                chunk.update_hash(data_digest)
            digest.update(encoding_name.encode() + data_digest.digest())
        return digest.hexdigest()[:32]

    def read(self) -> pa.Table:
        """The rows under their own column names."""
        return parse_chunks(self.chunks)

    def add_aliases(self, table: pa.Table) -> pa.Table:
        """Apply `columns` to the result of `read`. A later group may lack a column, as a later row may."""
        return alias_columns(table, self.aliases, allow_missing=self.index > 0)

    def get_location(self, row_index: int) -> str:
        """The file and line of a row, by its index in the whole input. Empty for rows given in Python."""
        index = row_index - self.first_row
        for chunk in self.chunks:
            if 0 <= index < len(chunk):
                return chunk.get_location(index)
            index -= len(chunk)
        return ""

    @contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Prefix an `InvalidInputError` that names a row by its index with that row's file and line."""
        try:
            yield
        except InvalidInputError as error:
            reference = _ROW_REFERENCE.search(str(error))
            if not reference and not str(error).startswith("no column"):
                raise
            if not (location := self.get_location(int(reference[1]) if reference else self.first_row)):
                raise
            raise InvalidInputError(f"{location}: {error}") from None


def iterate_row_groups(
    source: DataSource,
    limit: int | None = None,
    *,
    columns: KeyValueOptions = (),
    options: KeyValueOptions = (),
    max_bytes: int | None = None,
    max_rows: int | None = None,
) -> Iterator[RowGroup]:
    """Stream the rows that `read_rows` returns for the same arguments.

    A group ends with the row that brings it to `max_bytes` or `max_rows`. A row's size depends on that row and its
    format alone, so neither later rows nor the division into files change a group's boundaries.
    """
    max_bytes, max_rows = max_bytes or MAX_GROUP_BYTES, max_rows or MAX_GROUP_ROWS
    aliases = parse_key_values(columns, "--column")
    chunks: list[Chunk] = []
    index = first_row = row_count = byte_count = 0

    def build_group(is_full: bool) -> RowGroup:
        total_rows: int | None = first_row + row_count
        if is_full:
            total_rows = extrapolate_row_count(first_row + row_count, chunks[-1], limit)
        return RowGroup(index, first_row, row_count, byte_count, is_full, total_rows, tuple(chunks), aliases)

    for chunk in iterate_chunks(source, limit, options):
        offsets = np.concatenate([[0], chunk.measure_rows().cumsum()])
        start = 0
        while start < len(chunk):
            stop_by_bytes = int(offsets.searchsorted(offsets[start] + max_bytes - byte_count))
            stop = min(stop_by_bytes, start + max_rows - row_count, len(chunk))
            chunks.append(chunk.slice(start, stop))
            row_count += stop - start
            byte_count += int(offsets[stop] - offsets[start])
            start = stop
            if byte_count >= max_bytes or row_count == max_rows:
                yield build_group(is_full=True)
                index, first_row, row_count, byte_count = index + 1, first_row + row_count, 0, 0
                chunks.clear()
    if chunks:
        yield build_group(is_full=False)


def extrapolate_row_count(row_count: int, last_chunk: Chunk, limit: int | None) -> int | None:
    """The number of rows in the whole input, given that `row_count` of them end with `last_chunk`."""
    if not last_chunk.progress or not last_chunk.progress[1]:
        return limit
    total_rows = max(round(row_count / last_chunk.progress[1]), row_count)
    return min(total_rows, limit or total_rows)
