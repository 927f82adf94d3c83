"""Reading and creating the root of a store."""

import json
from contextlib import suppress
from typing import Any

from probestore.errors import InvalidInputError
from probestore.prompt_types import RENDERING_VERSION
from probestore.store.format import (
    FORMAT_NAME,
    FORMAT_VERSION,
    METADATA_KEY,
    ROW_GROUP_KIND,
    StoreMetadata,
    get_format_and_version,
)
from probestore.store.manifests import decode_group, encode_group, is_attempt_file, parse_manifest_numbers
from probestore.store.storage import Storage, translate_storage_errors


def read_metadata(storage: Storage) -> StoreMetadata | None:
    """Return None if the location is empty. Raise InvalidInputError if it holds anything but a store."""
    with translate_storage_errors(storage, "read a store at"):
        data, format_name, version = _read_root(storage)
        names: list[str] = []
        if format_name != FORMAT_NAME:
            # Reading again after the listing: a store that is being created is then never taken for other files.
            (names,) = storage.list_names([""])
            data, format_name, version = _read_root(storage)
    if data is None and all(map(is_attempt_file, names)):
        return None
    if format_name != FORMAT_NAME and not parse_manifest_numbers(names, ROW_GROUP_KIND):
        raise InvalidInputError(f"{storage.location} is not a store, and holds other files, which are left as they are")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InvalidInputError(
            f"{storage.location} has format version {version}, and this probestore reads up to {FORMAT_VERSION}: "
            "upgrade probestore"
        )
    return StoreMetadata.from_json(decode_group(storage, METADATA_KEY, data))


def _read_root(storage: Storage) -> tuple[bytes | None, Any, Any]:
    """Return the root's zarr.json, and the format name and version that it states, if it can be parsed."""
    (data,) = storage.read_files([METADATA_KEY])
    with suppress(ValueError, KeyError, TypeError):
        return data, *get_format_and_version(dict(json.loads(data or b"")["attributes"]))
    return data, None, None


def read_rendering_version(storage: Storage) -> int:
    """Return the store's rendering version, or the current one if the location is empty."""
    metadata = read_metadata(storage)
    return RENDERING_VERSION if metadata is None else metadata.rendering_version


def create_metadata(storage: Storage, metadata: StoreMetadata) -> None:
    """Write the root's zarr.json, unless it exists."""
    with translate_storage_errors(storage, "create"):
        storage.set_if_not_exists(METADATA_KEY, encode_group(metadata.to_json()))
