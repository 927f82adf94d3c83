"""The index of a large, finished store: one small file that replaces a scan of every manifest.

It is never required. Manifests are numbered consecutively and never change, so an index is current until the next row
group or column update exists, which a reader checks. A repair, the only other change, deletes the index first.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from probestore.store.arrays import CorruptDataError
from probestore.store.format import (
    CATALOG_INDEX_NAME,
    COLUMN_UPDATE_KIND,
    ROW_GROUP_KIND,
    CatalogIndex,
    StoreTotals,
    format_manifest_name,
)
from probestore.store.manifests import Manifest, decode_group, encode_group, format_manifest_key, is_attempt_file
from probestore.store.storage import Storage, translate_storage_errors

MIN_INDEXED_PARTS = 256  # a smaller store is scanned in milliseconds
INDEX_KEY = format_manifest_key(CATALOG_INDEX_NAME)


def read_index(storage: Storage) -> CatalogIndex | None:
    """Return None if there is no index. Raise CorruptDataError if it is damaged."""
    with translate_storage_errors(storage, "read a store at"):
        (data,) = storage.read_files([INDEX_KEY])
    if data is None:
        return None
    try:
        return CatalogIndex.from_json(decode_group(storage, INDEX_KEY, data))
    except KeyError:
        raise CorruptDataError(storage, INDEX_KEY, "is not an index") from None


def find_current_index(storage: Storage, store_id: str) -> CatalogIndex | None:
    """Return None if the index is missing, damaged, of another store, or older than a manifest."""
    with suppress(CorruptDataError):
        if (index := read_index(storage)) and index.store_id == store_id:
            next_names = [
                format_manifest_name(ROW_GROUP_KIND, len(index.row_group_attempt_ids)),
                format_manifest_name(COLUMN_UPDATE_KIND, index.next_column_update_number),
            ]
            with translate_storage_errors(storage, "read a store at"):
                if all(data is None for data in storage.read_files(list(map(format_manifest_key, next_names)))):
                    return index
    return None


def write_index(storage: Storage, index: CatalogIndex) -> None:
    """Call it under the lease that was held during the scan, so that no repair comes between the two."""
    storage.replace(INDEX_KEY, encode_group(index.to_json()))
    for name in filter(is_attempt_file, storage.list_names([CATALOG_INDEX_NAME])[0]):
        storage.delete(f"{CATALOG_INDEX_NAME}/{name}")


def delete_index(storage: Storage) -> None:
    storage.delete(INDEX_KEY)
    storage.remove_empty_directory(CATALOG_INDEX_NAME)


def add_row_groups(index: CatalogIndex, manifests: Sequence[Manifest]) -> CatalogIndex:
    row_groups = [manifest.row_group for manifest in manifests]
    return replace(
        _add_columns(index, (name for row_group in row_groups for name in row_group.column_names)),
        row_group_attempt_ids=(*index.row_group_attempt_ids, *(manifest.attempt_id for manifest in manifests)),
        row_offsets=(*index.row_offsets, *(row_group.first_row + row_group.row_count for row_group in row_groups)),
        part_offsets=(*index.part_offsets, *(row_group.parts[-1].number + 1 for row_group in row_groups)),
        totals=_add_files(index.totals, manifests),
    )


def add_column_updates(index: CatalogIndex, manifests: Sequence[Manifest], next_number: int) -> CatalogIndex:
    return replace(
        _add_columns(index, (name for manifest in manifests for name in manifest.column_update.column_names)),
        column_update_names=(*index.column_update_names, *(manifest.name for manifest in manifests)),
        next_column_update_number=next_number,
        totals=_add_files(index.totals, manifests),
    )


def add_parts(index: CatalogIndex, manifests: Sequence[Manifest]) -> CatalogIndex:
    parts, totals = [manifest.part for manifest in manifests], _add_files(index.totals, manifests)
    return replace(
        index,
        totals=replace(
            totals,
            part_count=totals.part_count + len(parts),
            row_count=totals.row_count + sum(part.row_count for part in parts),
            prompt_token_count=totals.prompt_token_count + sum(part.prompt_token_count for part in parts),
            distinct_token_count=totals.distinct_token_count + sum(part.distinct_token_count for part in parts),
        ),
    )


def _add_columns(index: CatalogIndex, column_names: Iterable[str]) -> CatalogIndex:
    return replace(index, column_names=tuple(dict.fromkeys([*index.column_names, *column_names])))


def _add_files(totals: StoreTotals, manifests: Sequence[Manifest]) -> StoreTotals:
    arrays = [array for manifest in manifests for array in manifest.arrays.values()]
    return replace(
        totals,
        shard_bytes=totals.shard_bytes + sum(array.shard_bytes for array in arrays),
        file_count=totals.file_count + len(manifests) + sum(1 + len(array.shards) for array in arrays),
    )
