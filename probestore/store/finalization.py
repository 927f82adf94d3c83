"""The end of a harvest: the store's index, and the deletion of files that no manifest names."""

from contextlib import suppress

from probestore.errors import ProbestoreError
from probestore.store import catalog_index
from probestore.store.catalog import Catalog
from probestore.store.leases import hold_lease, read_active_leases
from probestore.store.manifests import delete_uncommitted_attempts, is_attempt_file
from probestore.store.storage import translate_storage_errors

MAX_INDEX_ATTEMPTS = 3


def finalize_store(snapshot: Catalog) -> Catalog:
    """Scan the store again, index it, and delete expired leases and attempts that can no longer be committed."""
    storage, catalog = snapshot.storage, None
    if snapshot.part_count >= catalog_index.MIN_INDEXED_PARTS and (
        not snapshot.is_finished or catalog_index.find_current_index(storage, snapshot.metadata.id) != snapshot.index
    ):
        # The index is optional, so a read-only store or a running repair is no error. The scan below raises the others.
        with suppress(ProbestoreError, OSError), hold_lease(storage, "writer"):
            catalog = _scan_and_index(snapshot)
    catalog = catalog or Catalog.scan(storage, snapshot.metadata)
    with translate_storage_errors(storage, "clean up"):
        for manifests in catalog.iterate_manifest_batches():
            delete_uncommitted_attempts(storage, manifests)
        (names,) = storage.list_names([""])
        for name in set(filter(is_attempt_file, names)) - read_active_leases(storage, names).keys():
            storage.delete(name)
    return catalog


def _scan_and_index(snapshot: Catalog) -> Catalog:
    storage, metadata = snapshot.storage, snapshot.metadata
    for _ in range(MAX_INDEX_ATTEMPTS):
        previous_index = catalog_index.find_current_index(storage, metadata.id)
        catalog = Catalog.scan(storage, metadata)
        if not catalog.is_finished:
            if previous_index:
                catalog_index.delete_index(storage)
            return catalog
        catalog_index.write_index(storage, catalog.index)
        # A concurrent writer may have added rows since the scan, and this write may have replaced its newer index.
        if catalog_index.find_current_index(storage, metadata.id):
            break
    return catalog
