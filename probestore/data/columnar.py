"""Parquet and Arrow files, one batch at a time."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import IO

import pyarrow as pa

from probestore.data.chunks import CHUNK_BYTES, CHUNK_ROWS, Chunk, chunk_tables
from probestore.data.tables import replace_class_indices

_ARROW_FILE_MAGIC = b"ARROW1"


def iterate_parquet_chunks(file: IO[bytes]) -> Iterator[Chunk]:
    import pyarrow.parquet as pq

    # With a `buffer_size` and no `pre_buffer`, Arrow reads page by page instead of whole column chunks.
    parquet = pq.ParquetFile(file, buffer_size=CHUNK_BYTES // 8, pre_buffer=False)

    def iterate_tables() -> Iterator[pa.Table]:
        for index in range(parquet.num_row_groups):
            metadata = parquet.metadata.row_group(index)
            batch_size = min(4 * CHUNK_BYTES * metadata.num_rows // (metadata.total_byte_size or 1) + 1, CHUNK_ROWS)
            yield from map(pa.table, parquet.iter_batches(batch_size, [index], use_threads=False))

    return chunk_tables(iterate_tables(), parquet.metadata.num_rows)


def iterate_arrow_chunks(file: IO[bytes]) -> Iterator[Chunk]:
    """Arrow's file format, also called Feather, or the stream format in which Hugging Face saves datasets."""
    is_file_format = file.read(len(_ARROW_FILE_MAGIC)) == _ARROW_FILE_MAGIC
    file.seek(0)
    if is_file_format:
        reader = pa.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = reader = pa.ipc.open_stream(file)
    class_names = _read_class_names(reader.schema)
    tables = (replace_class_indices(_validate_batch(batch), class_names) for batch in batches)
    return chunk_tables(tables, reader.count_rows() if is_file_format else None)


def _validate_batch(batch: pa.RecordBatch) -> pa.Table:
    """Arrow's reader does not check offsets, so a damaged file would cause reads out of bounds."""
    batch.validate(full=True)
    return pa.table(batch)


def _read_class_names(schema: pa.Schema) -> Mapping[str, Sequence[str]]:
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    return {
        name: feature["names"]
        for name, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }
