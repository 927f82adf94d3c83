"""A small sample of a large input, with an estimate of its row count."""

import math
from collections.abc import Iterator

import numpy as np

from probestore.data.chunks import Chunk
from probestore.data.columns import KeyValueOptions, parse_key_values
from probestore.data.files import iterate_file_chunks
from probestore.data.row_groups import RowGroup, extrapolate_row_count
from probestore.data.sources import DataSource, detect_paths, iterate_chunks, resolve_files

SAMPLE_BYTES = 4 << 20
MAX_SAMPLED_FILES = 8
# A decompressor reads ahead by about 128 kB, so the consumed fraction of a file is accurate only after megabytes.
SCANNED_BYTES = 16 << 20


def sample_input(
    source: DataSource,
    limit: int | None = None,
    *,
    columns: KeyValueOptions = (),
    options: KeyValueOptions = (),
    max_bytes: int = SAMPLE_BYTES,
) -> RowGroup:
    """About `max_bytes` of rows from the start of `source`, or of several of its files at even byte intervals.

    The group's `estimated_total_rows` is that of the whole input. An iterator loses the rows that are scanned.
    """
    source, paths = detect_paths(source)
    chunks: list[Chunk] = []
    total_rows = None
    if paths and limit is None:
        files, read_options = resolve_files(paths, options)
        file_ends = np.cumsum([file.size for file in files])
        if len(files) > 1 and file_ends[-1]:
            # Each offset selects the file that contains it, and stands for an equal fraction of all bytes.
            offsets = (np.arange(MAX_SAMPLED_FILES) + 0.5) / MAX_SAMPLED_FILES * file_ends[-1]
            indices, counts = np.unique(file_ends.searchsorted(offsets), return_counts=True)
            total_rows = 0
            for index, weight in zip(indices, counts / MAX_SAMPLED_FILES, strict=True):
                file_chunks = iterate_file_chunks([files[index]], read_options)
                file_sample, file_rows = _sample_chunks(file_chunks, None, weight * max_bytes)
                chunks += file_sample
                total_rows += round((file_rows or 0) * weight * file_ends[-1] / files[index].size)
    if not chunks:
        chunks, total_rows = _sample_chunks(iterate_chunks(source, limit, options), limit, max_bytes)
    row_count, byte_count = sum(map(len, chunks)), sum(int(chunk.measure_rows().sum()) for chunk in chunks)
    total_rows = total_rows and max(total_rows, row_count)
    aliases = parse_key_values(columns, "--column")
    return RowGroup(0, 0, row_count, byte_count, total_rows != row_count, total_rows, tuple(chunks), aliases)


def _sample_chunks(chunks: Iterator[Chunk], limit: int | None, max_bytes: float) -> tuple[list[Chunk], int | None]:
    """Equal fractions of the chunks in the first `SCANNED_BYTES`, and the estimated row count of all `chunks`."""
    scanned_chunks, byte_count, row_count = [], 0, 0
    total_rows: int | None
    for chunk in chunks:
        scanned_chunks.append(chunk)
        byte_count += int(chunk.measure_rows().sum())
        row_count += len(chunk)
        if byte_count >= SCANNED_BYTES:
            total_rows = extrapolate_row_count(row_count, chunk, limit)
            break
    else:
        total_rows = row_count
    fraction = max_bytes / max(byte_count, 1)
    return [chunk.slice(0, math.ceil(fraction * len(chunk))) for chunk in scanned_chunks], total_rows
