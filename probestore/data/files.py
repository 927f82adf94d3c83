"""Reads files, compressed or not, as chunks of rows."""

import gzip
import itertools
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, cast

import pyarrow as pa

from probestore.data.chunks import Chunk, TableChunk
from probestore.data.columnar import iterate_arrow_chunks, iterate_parquet_chunks
from probestore.data.delimited import iterate_delimited_chunks
from probestore.data.file_systems import get_file_system
from probestore.data.json_documents import iterate_json_chunks
from probestore.data.line_chunks import JsonLinesChunk, TextChunk, iterate_line_chunks
from probestore.data.lines import read_numbered_lines
from probestore.data.options import ReadOptions
from probestore.data.paths import InputFile, translate_file_errors
from probestore.errors import InvalidInputError


def iterate_file_chunks(files: Sequence[InputFile], options: ReadOptions) -> Iterator[Chunk]:
    """The rows of each file in turn. A chunk's `progress` is a fraction of the bytes of all `files`."""
    total_bytes, preceding_bytes = sum(file.size for file in files), 0
    for file in files:
        with (
            translate_file_errors(file.path),
            get_file_system(file.path).open_file(file.path) as raw_stream,
            _decompress(raw_stream, file) as stream,
        ):
            end = 0.0
            for chunk in _read_chunks(stream, options.model_copy(update={"format": file.format}), len(files) > 1):
                chunk.path = file.path
                if file.size:
                    start, end = chunk.progress or (end, raw_stream.tell() / file.size)
                    offsets = preceding_bytes + start * file.size, preceding_bytes + end * file.size
                    chunk.progress = offsets[0] / total_bytes, offsets[1] / total_bytes
                if isinstance(chunk, TableChunk):
                    chunk.table = _add_partition_columns(chunk.table, file.partition)
                yield chunk
        preceding_bytes += file.size


@contextmanager
def _decompress(stream: IO[bytes], file: InputFile) -> Iterator[IO[bytes]]:
    if file.compression is None:
        yield stream
        return
    if not file.size and stream.seekable():  # Both decompressors would accept it as a file with no rows.
        if not stream.read(1):
            raise InvalidInputError("the compressed file is truncated to 0 bytes")
        stream.seek(0)
    with gzip.open(stream) if file.compression == "gzip" else pa.CompressedInputStream(stream, "zstd") as decompressed:
        if file.format not in ("parquet", "arrow"):
            yield cast(IO[bytes], decompressed)
            return
        with tempfile.TemporaryFile() as seekable_copy:
            shutil.copyfileobj(decompressed, seekable_copy)
            seekable_copy.seek(0)
            yield seekable_copy


def _read_chunks(stream: IO[bytes], options: ReadOptions, is_shard: bool) -> Iterator[Chunk]:
    match options.format:
        case "parquet":
            return iterate_parquet_chunks(stream)
        case "arrow":
            return iterate_arrow_chunks(stream)
        case "json":
            return iterate_json_chunks(stream, options, is_shard)
        case "jsonl":
            return iterate_line_chunks(JsonLinesChunk, stream, options)
        case "txt":
            return iterate_line_chunks(TextChunk, stream, options)
    lines = itertools.islice(read_numbered_lines(stream, options.encoding), options.skip, None)
    return iterate_delimited_chunks(lines, options)


def _add_partition_columns(table: pa.Table, partition: Mapping[str, str | None]) -> pa.Table:
    for name, value in partition.items():
        if name not in table.column_names:
            table = table.append_column(name, pa.repeat(pa.scalar(value, pa.string()), len(table)))
    return table
