"""Zarr v3 arrays of whole layers in each shard, written and read without copies.

The first of three dimensions is the layer; an array with fewer has one layer. Each layer is split by rows into chunks.
zarr-python reads these files, but returns zeros for a missing chunk, where this module raises CorruptDataError.
"""

import errno
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from crc32c import crc32c
from numcodecs import Zstd

from probestore.errors import CorruptStoreError
from probestore.store.array_documents import (
    ZSTD_LEVEL,
    encode_array_document,
    is_equivalent_document,
    rebuild_array_document,
    split_shape,
)
from probestore.store.format import BFLOAT16_ATTRIBUTES, METADATA_KEY, ArrayMetadata, format_shard_key
from probestore.store.storage import Storage, translate_storage_errors

CHUNK_BYTES = 1 << 19
SHARD_BYTES = 1 << 25  # the minimum, in an array of several shards
CHECKSUM_BYTES = 4
ENTRY_BYTES = 16  # a chunk's offset and length in the shard's index


class CorruptDataError(CorruptStoreError):
    """A committed file is missing, short or altered. Its key begins with the name of its part."""

    def __init__(self, storage: Storage, key: str, fault: str) -> None:
        super().__init__(storage, key, fault)
        self.location, self.detail = storage.location, f"{key} {fault}"

    def __str__(self) -> str:
        return f"{self.location} is damaged: {self.detail}; run `probestore verify --repair` on it"


def count_chunks(array: ArrayMetadata) -> int:
    """Return the number of chunks in each layer."""
    return math.ceil(split_shape(array.shape)[1] / array.rows_per_chunk)


def count_shards(layer_count: int, layer_bytes: int) -> int:
    """Return the most shards, of SHARD_BYTES or more, that divide the layers evenly.

    A file system lets one thread at a time write to a file, so a large array needs several.
    """
    counts = range(min(layer_count, layer_count * layer_bytes // SHARD_BYTES), 0, -1)
    return next((count for count in counts if layer_count % count == 0), 1)


def _compute_checksum(data: bytes | np.ndarray) -> bytes:
    return crc32c(data).to_bytes(CHECKSUM_BYTES, "little")


def write_array(
    storage: Storage,
    path: str,
    values: np.ndarray,
    is_compressed: bool,
    attributes: dict[str, Any],
    can_split: bool = False,
    map_shards: Callable[..., Iterator[int]] = map,
) -> ArrayMetadata:
    """`map_shards` may be a thread pool's `map`. The files do not depend on it."""
    shape = list(values.shape)
    layer_count, row_count, row_shape = split_shape(shape)
    row_bytes = math.prod(row_shape) * values.itemsize
    # Chunks of equal size leave less than one row of padding for each.
    rows_per_chunk = math.ceil(row_count / math.ceil(row_count * row_bytes / CHUNK_BYTES))
    shard_count = count_shards(layer_count, row_count * row_bytes) if can_split else 1

    def write_shard(shard_index: int, layers: np.ndarray) -> int:
        lengths: list[int] = []
        buffers = _iterate_shard_buffers(layers, rows_per_chunk * row_bytes, is_compressed, lengths)
        storage.write(format_shard_key(path, len(shape), shard_index), buffers)
        return sum(lengths) + ENTRY_BYTES * len(lengths) + CHECKSUM_BYTES

    shard_values = np.split(values if len(shape) == 3 else values[None], shard_count)
    sizes = list(map_shards(write_shard, range(shard_count), shard_values))
    array = _describe_array(path, values.dtype.name, shape, rows_per_chunk, is_compressed, sizes)
    document = encode_array_document(array, attributes)
    storage.write(array.metadata_key, [document])
    return replace(array, metadata_crc32c=crc32c(document))


def _describe_array(
    path: str, dtype: str, shape: list[int], rows_per_chunk: int, is_compressed: bool, shard_sizes: list[int]
) -> ArrayMetadata:
    """The result lacks the checksum of its zarr.json, which is encoded from it."""
    split_bytes = tuple(shard_sizes) if len(shard_sizes) > 1 else ()
    return ArrayMetadata(path, dtype, shape, rows_per_chunk, is_compressed, sum(shard_sizes), 0, split_bytes)


def _iterate_shard_buffers(
    layers: np.ndarray, chunk_bytes: int, is_compressed: bool, lengths: list[int]
) -> Iterator[bytes | np.ndarray]:
    """Appends each chunk's stored length to `lengths`. A layer is copied only if it is not contiguous itself."""
    for layer in layers:
        layer_bytes = np.ascontiguousarray(layer).reshape(-1).view(np.uint8)
        for start in range(0, len(layer_bytes), chunk_bytes):
            chunk = layer_bytes[start : start + chunk_bytes]
            if len(chunk) < chunk_bytes:
                chunk = np.concatenate([chunk, np.zeros(chunk_bytes - len(chunk), np.uint8)])
            if is_compressed:
                chunk = Zstd(ZSTD_LEVEL).encode(chunk)
            lengths.append(len(chunk) + CHECKSUM_BYTES)
            yield from (chunk, _compute_checksum(chunk))
    index = np.column_stack([np.cumsum(lengths) - lengths, lengths]).astype("<u8").tobytes()
    yield from (index, _compute_checksum(index))


class LayerReader:
    """Reads one layer of an array. Every chunk is checked against its checksum before it is used."""

    def __init__(self, storage: Storage, array: ArrayMetadata, layer_index: int = 0) -> None:
        layer_count, self.row_count, self._row_shape = split_shape(array.shape)
        layer_count //= len(shards := array.shards)
        shard_index, layer_index = divmod(layer_index, layer_count)
        self._storage, self._array, (self._key, self._shard_bytes) = storage, array, shards[shard_index]
        self.rows_per_chunk, self.chunk_count = array.rows_per_chunk, count_chunks(array)
        self._chunk_bytes = self.rows_per_chunk * math.prod(self._row_shape) * np.dtype(array.dtype).itemsize
        # A read fills two buffers for each chunk, and systems take up to 1,024.
        self._chunks_per_read = min(512, max(1, storage.read_size_bytes // self._chunk_bytes))
        index = np.empty(layer_count * self.chunk_count * ENTRY_BYTES, np.uint8)
        self._read_payloads(self._shard_bytes - len(index) - CHECKSUM_BYTES, [index])
        self._entries = index.view("<u8").reshape(layer_count, self.chunk_count, 2)[layer_index].tolist()

    def _read_payloads(self, offset: int, payloads: list[np.ndarray]) -> None:
        """Read contiguous payloads, each followed by its checksum."""
        checksums = np.empty((len(payloads), CHECKSUM_BYTES), np.uint8)
        buffers = [buffer for pair in zip(payloads, checksums, strict=True) for buffer in pair]
        with translate_storage_errors(self._storage, f"read {self._key} in"):
            try:
                byte_count = self._storage.read_into(self._key, offset, buffers)
            except FileNotFoundError:
                raise CorruptDataError(self._storage, self._key, "is missing") from None
        if byte_count < sum(map(len, buffers)):
            with translate_storage_errors(self._storage, f"read {self._key} in"):
                if self._storage.get_size(self._key) >= self._shard_bytes:
                    raise OSError(
                        errno.EIO,
                        f"a read at offset {offset} ended after {byte_count} bytes, before the end of the file",
                    )
            raise CorruptDataError(self._storage, self._key, "is truncated")
        if b"".join(map(_compute_checksum, payloads)) != checksums.tobytes():
            raise CorruptDataError(self._storage, self._key, "fails its checksum")

    def allocate_buffer(self, chunk_count: int) -> np.ndarray:
        return np.empty((chunk_count * self.rows_per_chunk, *self._row_shape), self._array.dtype)

    def read_chunks(self, first_chunk: int, stop: int, output: np.ndarray) -> np.ndarray:
        """Read whole chunks into the start of `output`, and return its rows that are not padding."""
        targets = (
            output[: (stop - first_chunk) * self.rows_per_chunk]
            .view(np.uint8)
            .reshape(stop - first_chunk, self._chunk_bytes)
        )
        for start in range(first_chunk, stop, self._chunks_per_read):
            entries = self._entries[start : min(stop, start + self._chunks_per_read)]
            chunks = list(targets[start - first_chunk : start - first_chunk + len(entries)])
            if self._array.is_compressed:
                compressed_chunks = [np.empty(length - CHECKSUM_BYTES, np.uint8) for _, length in entries]
                self._read_payloads(entries[0][0], compressed_chunks)
                for source, chunk in zip(compressed_chunks, chunks, strict=True):
                    Zstd().decode(source, out=chunk)
            else:
                self._read_payloads(entries[0][0], chunks)
        return output[: min(self.row_count, stop * self.rows_per_chunk) - first_chunk * self.rows_per_chunk]

    def read_all(self) -> np.ndarray:
        return self.read_chunks(0, self.chunk_count, self.allocate_buffer(self.chunk_count))

    def iterate_blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield (first row, rows) in order. Each block is overwritten by the next."""
        buffer = self.allocate_buffer(min(self.chunk_count, self._chunks_per_read))
        for first_chunk in range(0, self.chunk_count, self._chunks_per_read):
            stop = min(self.chunk_count, first_chunk + self._chunks_per_read)
            yield first_chunk * self.rows_per_chunk, self.read_chunks(first_chunk, stop, buffer)

    def read_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return `rows`, reading only the chunks that hold them."""
        row_chunk_indices, offsets_in_chunk = np.divmod(rows, self.rows_per_chunk)
        chunks = np.unique(row_chunk_indices)
        buffer = self.allocate_buffer(len(chunks))
        run_starts = np.flatnonzero(np.diff(chunks, prepend=-2) > 1).tolist()
        for start, stop in zip(run_starts, [*run_starts, len(chunks)][1:], strict=True):
            self.read_chunks(chunks[start], chunks[stop - 1] + 1, buffer[start * self.rows_per_chunk :])
        return buffer[np.searchsorted(chunks, row_chunk_indices) * self.rows_per_chunk + offsets_in_chunk]


def verify_chunks(storage: Storage, array: ArrayMetadata) -> None:
    """Raise CorruptDataError unless every value of the array is as it was committed."""
    for layer_index in range(split_shape(array.shape)[0]):
        for _ in LayerReader(storage, array, layer_index).iterate_blocks():
            pass


def find_restorable_faults(storage: Storage, array: ArrayMetadata) -> dict[str, str]:
    """The fault, by key, of each file that `restore_array` would rewrite. Assumes that `verify_chunks` passes."""
    faults = {}
    (metadata,) = storage.read_files([array.metadata_key])
    if metadata is None:
        faults[array.metadata_key] = "is missing"
    elif crc32c(metadata) != array.metadata_crc32c and not is_equivalent_document(metadata, array):
        faults[array.metadata_key] = "fails its checksum"
    for key, byte_count in array.shards:
        if storage.get_size(key) > byte_count:
            faults[key] = "is longer than it was"
    return faults


def restore_array(storage: Storage, array: ArrayMetadata) -> None:
    """Rebuild the array's zarr.json from its manifest, and drop bytes after the end of a shard, where needed."""
    faults = find_restorable_faults(storage, array)
    if array.metadata_key in faults:
        storage.replace(array.metadata_key, rebuild_array_document(array))
    for key, byte_count in array.shards:
        if key in faults:
            shard = np.empty(byte_count, np.uint8)
            if storage.read_into(key, 0, [shard]) != byte_count:
                raise OSError(errno.EIO, f"a read of {key} ended before the end of the file")
            storage.replace(key, shard.tobytes())


def recover_array_metadata(storage: Storage, path: str) -> ArrayMetadata:
    """Describe an array from its own files. Raise CorruptDataError unless every chunk passes its checksum."""
    key = f"{path}/{METADATA_KEY}"
    try:
        document = json.loads(storage.read_files([key])[0] or b"")
        shape, dtype, sharding = document["shape"], document["data_type"], document["codecs"][0]["configuration"]
        rows_per_chunk = split_shape(sharding["chunk_shape"])[1]
        is_compressed = any(codec["name"] == "zstd" for codec in sharding["codecs"])
        layers_per_shard = split_shape(document["chunk_grid"]["configuration"]["chunk_shape"])[0]
        shard_count, remainder = divmod(split_shape(shape)[0], layers_per_shard)
        if remainder or shard_count < 1:
            raise ValueError(shape)
        sizes = [storage.get_size(format_shard_key(path, len(shape), index)) for index in range(shard_count)]
        array = _describe_array(path, dtype, shape, rows_per_chunk, is_compressed, sizes)
        for shard in array.shards:
            if shard.byte_count <= layers_per_shard * count_chunks(array) * ENTRY_BYTES + CHECKSUM_BYTES:
                raise CorruptDataError(storage, shard.key, "is truncated")
        verify_chunks(storage, array)
    except FileNotFoundError, ValueError, LookupError, TypeError, ZeroDivisionError, RuntimeError:  # the last is zstd's
        raise CorruptDataError(storage, key, "does not describe its shard") from None
    attributes = BFLOAT16_ATTRIBUTES if dtype == "uint16" else {}
    return replace(
        array, metadata_crc32c=crc32c(encode_array_document(array, attributes, "dimension_names" in document))
    )
