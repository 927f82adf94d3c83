"""The commit protocol. A manifest is a Zarr group whose zarr.json is created once, after the arrays that it names.

Each attempt writes arrays under its own random id, so writers never share a file and need no lock. The first commit
wins. Once a manifest exists no other attempt can be committed, so their files are safe to delete.
"""

import hashlib
import itertools
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from probestore.errors import ProbestoreError
from probestore.kernels.runtime import get_thread_count
from probestore.store.arrays import CorruptDataError, LayerReader, write_array
from probestore.store.format import (
    BFLOAT16_ATTRIBUTES,
    CHECKSUM_KEY,
    METADATA_KEY,
    ArrayMetadata,
    ColumnUpdateAttributes,
    Json,
    ManifestKind,
    PartAttributes,
    RowGroupAttributes,
    decode_manifest,
    encode_manifest,
)
from probestore.store.storage import PARTIAL_SUFFIX, Storage, select_error_type, translate_storage_errors

MIN_THREADED_WRITE_BYTES = 1 << 23

_ATTEMPT_FILE_PATTERN = re.compile(rf"[0-9a-f]{{16}}((-[a-z][a-z0-9_]*){{1,2}}|{re.escape(PARTIAL_SUFFIX)})")


def parse_manifest_numbers(names: Sequence[str], kind: ManifestKind) -> list[int]:
    """Return the sorted numbers of the manifests of one `kind` among `names`."""
    matches = map(re.compile(rf"{kind}-(\d{{6}}|[1-9]\d{{6,}})").fullmatch, names)
    return sorted(int(match[1]) for match in matches if match)


def is_attempt_file(name: str) -> bool:
    return _ATTEMPT_FILE_PATTERN.fullmatch(name) is not None


def format_manifest_key(name: str) -> str:
    return f"{name}/{METADATA_KEY}"


def _compute_checksum(attributes: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(attributes).encode()).hexdigest()[:16]


def encode_group(attributes: Mapping[str, Any]) -> bytes:
    """Return a group's zarr.json, with a checksum of `attributes` appended to them."""
    checksummed_attributes = {**attributes, CHECKSUM_KEY: _compute_checksum(attributes)}
    return json.dumps({"zarr_format": 3, "node_type": "group", "attributes": checksummed_attributes}).encode()


def decode_group(storage: Storage, key: str, data: bytes | None) -> Json:
    """Return the attributes before the checksum. A Zarr library may have reformatted the file, and appended others."""
    if data is None:
        raise CorruptDataError(storage, key, "is missing")
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        group = json.loads(data)
        attributes = dict(itertools.takewhile(lambda item: item[0] != CHECKSUM_KEY, group["attributes"].items()))
        is_group = (group["zarr_format"], group["node_type"]) == (3, "group")
        if is_group and group["attributes"][CHECKSUM_KEY] == _compute_checksum(attributes):
            return attributes
    raise CorruptDataError(storage, key, "fails its checksum")


@dataclass(frozen=True)
class Manifest:
    """A committed row group, column update or part. Only the property of its own kind can be decoded."""

    storage: Storage
    name: str
    attempt_id: str
    arrays: dict[str, ArrayMetadata]
    attributes: Json
    is_committed_attempt: bool = False  # set by `commit_manifest` if the attempt that it made is this one

    @cached_property
    def row_group(self) -> RowGroupAttributes:
        return RowGroupAttributes.from_json(self.attributes)

    @cached_property
    def column_update(self) -> ColumnUpdateAttributes:
        return ColumnUpdateAttributes.from_json(self.attributes)

    @cached_property
    def part(self) -> PartAttributes:
        return PartAttributes.from_json(self.attributes)

    def open_layer(self, array_name: str, layer_index: int = 0) -> LayerReader:
        return LayerReader(self.storage, self.arrays[array_name], layer_index)


def load_manifests(storage: Storage, names: Sequence[str]) -> list[Manifest | None]:
    """Return None for each name that is not committed."""
    keys = list(map(format_manifest_key, names))
    with translate_storage_errors(storage, "read a manifest of"):
        files = storage.read_files(keys)

    def decode_file(name: str, key: str, data: bytes) -> Manifest:
        attributes = decode_group(storage, key, data)
        return Manifest(storage, name, *decode_manifest(attributes), attributes)

    return [
        None if data is None else decode_file(name, key, data)
        for name, key, data in zip(names, keys, files, strict=True)
    ]


@dataclass(frozen=True)
class ArrayPayload:
    """An array to write. With `is_bfloat16`, `values` are its uint16 bits. `can_split` allows several shards."""

    values: np.ndarray
    is_compressed: bool = False
    is_bfloat16: bool = False
    can_split: bool = False


def _write_arrays(
    storage: Storage, paths: Mapping[str, str], payloads: Mapping[str, ArrayPayload]
) -> dict[str, ArrayMetadata]:
    """Shards are checksummed and written on as many threads as torch uses. None outlives this call."""

    def write_payload(array_name: str, map_shards: Any = map) -> ArrayMetadata:
        payload = payloads[array_name]
        attributes = BFLOAT16_ATTRIBUTES if payload.is_bfloat16 else {}
        return write_array(
            storage, paths[array_name], payload.values, payload.is_compressed, attributes, payload.can_split, map_shards
        )

    thread_count = get_thread_count()
    if thread_count == 1 or sum(payload.values.nbytes for payload in payloads.values()) < MIN_THREADED_WRITE_BYTES:
        return {array_name: write_payload(array_name) for array_name in payloads}
    # The second pool's threads only wait for their arrays' shards.
    with ThreadPoolExecutor(thread_count, "probestore-write") as shard_pool, ThreadPoolExecutor(thread_count) as pool:
        return dict(zip(payloads, pool.map(partial(write_payload, map_shards=shard_pool.map), payloads), strict=True))


def commit_manifest(
    storage: Storage, name: str, attributes: Mapping[str, Any], payloads: Mapping[str, ArrayPayload]
) -> Manifest:
    """Make one attempt, and return the committed manifest, which may be a concurrent writer's."""
    attempt_id = secrets.token_hex(8)
    paths = {array_name: f"{name}/{attempt_id}-{array_name}" for array_name in payloads}
    may_be_committed, manifest = False, None
    try:
        arrays = _write_arrays(storage, paths, payloads)
        storage.flush([key for array in arrays.values() for key in (array.metadata_key, *dict(array.shards))])
        data = encode_group(encode_manifest(attributes, attempt_id, arrays))
        may_be_committed = True
        storage.set_if_not_exists(format_manifest_key(name), data)
        # Only the manifest identifies the committed attempt: a retried request can conflict with itself.
        (manifest,) = load_manifests(storage, [name])
    except OSError as error:
        # A concurrent writer that has committed deletes this attempt's files, which makes a write to them fail.
        with suppress(ProbestoreError):
            (manifest,) = load_manifests(storage, [name])
        if manifest is None:
            raise select_error_type(error)(
                f"cannot write {name} of {storage.location}: {error.strerror or error}; "
                "finished parts are kept, so fix that and run the command again"
            ) from error
    finally:
        if manifest.attempt_id != attempt_id if manifest else not may_be_committed:
            with suppress(OSError):
                for path in paths.values():
                    storage.delete(path)
    assert manifest is not None
    return replace(manifest, is_committed_attempt=manifest.attempt_id == attempt_id)


def delete_uncommitted_attempts(storage: Storage, manifests: Sequence[Manifest]) -> None:
    """Delete the files of other attempts in the directories of `manifests`."""
    listings = storage.list_names([manifest.name for manifest in manifests])
    for manifest, file_names in zip(manifests, listings, strict=True):
        for file_name in filter(is_attempt_file, file_names):
            if not file_name.startswith(f"{manifest.attempt_id}-"):
                storage.delete(f"{manifest.name}/{file_name}")


def roll_back_commit(storage: Storage, name: str) -> None:
    """Delete a manifest and then its arrays, so that it never names a missing file."""
    (file_names,) = storage.list_names([name])
    storage.delete(format_manifest_key(name))
    for file_name in filter(is_attempt_file, file_names):
        storage.delete(f"{name}/{file_name}")
    storage.remove_empty_directory(name)
