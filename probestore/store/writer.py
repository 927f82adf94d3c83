"""Writing a store. `StoreWriter` runs in the driver and plans rows; `PartWriter` runs in workers and commits parts."""

import os
import secrets
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from probestore.errors import ClusterError, InvalidInputError, ModelMismatchError
from probestore.models.description import ModelDescription
from probestore.prompt_types import RENDERING_VERSION
from probestore.store.append import RowGroupPlan, commit_row_group
from probestore.store.catalog import Catalog, group_by_part
from probestore.store.finalization import finalize_store
from probestore.store.format import (
    METADATA_KEY,
    ROW_GROUP_KIND,
    WINDOW_START_COLUMN,
    WINDOWS_ARRAY,
    HarvestSettings,
    PartSpec,
    StoreMetadata,
    format_manifest_name,
)
from probestore.store.inputs import commit_column_update
from probestore.store.leases import hold_lease
from probestore.store.manifests import load_manifests, roll_back_commit
from probestore.store.metadata import create_metadata, read_metadata
from probestore.store.parts import PartData, commit_part
from probestore.store.reader import Store, build_store
from probestore.store.storage import PARTIAL_SUFFIX, Storage, open_storage, translate_storage_errors
from probestore.store.windows import index_documents


@dataclass(frozen=True)
class PendingPart:
    """A planned part that is not committed. Each array has an entry for each of its rows, in the part's order.

    `input_row_indices` count from the first input row of its row group. Without windows, `window_starts` are 0.
    """

    spec: PartSpec
    input_row_indices: np.ndarray
    store_row_indices: np.ndarray
    window_starts: np.ndarray

    @property
    def input_row_count(self) -> int:
        """The input rows that begin in this part."""
        return int((self.window_starts == 0).sum())


class StoreWriter:
    """Creates or extends the store at `location`. Other writers may be active at the same time.

    Methods read `catalog`, a snapshot of the store that the constructor, `refresh` and `create` take.
    A harvest calls `create` if `metadata` is None; then, inside `hold_lease`, `refresh`, `update_columns` and
    `add_row_group`; commits each pending part through a `PartWriter`; and ends with `finish`.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self._storage = open_storage(location)
        self.location = self._storage.location
        self.has_added_rows = False
        self._next_update_number = 0
        self.refresh()

    def refresh(self) -> None:
        self._snapshot = Catalog.find(self._storage)

    @property
    def metadata(self) -> StoreMetadata | None:
        """None until the store exists."""
        return self._snapshot.metadata if self._snapshot else None

    @property
    def parts(self) -> list[PartSpec]:
        """Every planned part, whether committed or not."""
        return self.catalog.parts

    @property
    def catalog(self) -> Catalog:
        if self._snapshot is None:
            raise InvalidInputError(f"there is no store at {self.location}")
        return self._snapshot

    def get_free_bytes(self) -> int | None:
        """Return None on S3."""
        return self._storage.get_free_bytes()

    def create(
        self,
        settings: HarvestSettings,
        model: ModelDescription,
        prefix_ids: Sequence[int],
        rendering_version: int = RENDERING_VERSION,
        copy_hash: str | None = None,
    ) -> bool:
        """Create the store. Return False if a concurrent writer created it first, possibly with other settings."""
        metadata = StoreMetadata(secrets.token_hex(8), settings, model, tuple(prefix_ids), rendering_version, copy_hash)
        create_metadata(self._storage, metadata)
        self.refresh()
        return self.catalog.metadata.id == metadata.id

    def validate_settings(self, settings: HarvestSettings) -> None:
        """Raise ModelMismatchError if the store has another model, and InvalidInputError for any other difference."""
        stored = self.catalog.metadata.settings
        if differences := settings.find_differences(stored):
            is_same_model = (settings.weights_hash, settings.tokenizer_hash) == (
                stored.weights_hash,
                stored.tokenizer_hash,
            )
            raise (InvalidInputError if is_same_model else ModelMismatchError)(
                f"{self.location} was harvested with other settings, and is left as it is; "
                f"what differs: {', '.join(differences)}"
            )

    def hold_lease(self) -> AbstractContextManager[None]:
        """Exclude repairs for the duration of a `with` block. One may have ended just before it, so call `refresh`."""
        return hold_lease(self._storage, "writer")

    def has_same_contents(self, row_group_index: int, content_hash: str) -> bool:
        """Whether the row group was made from rows with `content_hash`, and its columns were never updated."""
        manifest = self.catalog.get_row_group(row_group_index)
        updates = (update.column_update for update in self.catalog.column_updates)
        return manifest.row_group.content_hash == content_hash and not any(
            update.column_names and update.row_group_attempt_id == manifest.attempt_id for update in updates
        )

    def get_pending_parts(self, row_group_index: int) -> list[PendingPart]:
        """Return the row group's uncommitted parts."""
        manifest, missing_numbers = self.catalog.get_row_group(row_group_index), self.catalog.missing_part_numbers
        if not (parts := [part for part in manifest.row_group.parts if part.number in missing_numbers]):
            return []
        plan = self.catalog.read_row_group_plan(row_group_index)
        input_row_indices, window_starts = np.arange(len(plan)), np.zeros(len(plan), np.int64)
        if WINDOWS_ARRAY in manifest.arrays:
            windows = manifest.open_layer(WINDOWS_ARRAY).read_all()
            input_row_indices, window_starts = index_documents(windows), windows[:, WINDOW_START_COLUMN]
        rows_by_part, first_row = group_by_part(plan), manifest.row_group.first_row
        return [
            PendingPart(part, input_row_indices[rows], first_row + rows, window_starts[rows])
            for part, rows in ((part, rows_by_part[part.number]) for part in parts)
        ]

    def update_columns(self, row_group_index: int, columns: pa.Table, ends_source: bool = False) -> None:
        """Record `columns` for the row group's first rows. `ends_source` records that no input row follows it."""
        number = commit_column_update(self.catalog, row_group_index, columns, self._next_update_number, ends_source)
        self._next_update_number = number + 1

    def add_row_group(
        self, plan: RowGroupPlan, source_index: int | None = None, has_more_rows: bool = False
    ) -> list[PendingPart] | None:
        """Return the new parts, or None if a concurrent writer added rows first: compare those, and try again.

        With no `source_index`, the rows begin a source. With `has_more_rows`, the store is unfinished until another
        row group continues that source.
        """
        index = self.catalog.row_group_count
        manifest = commit_row_group(self.catalog, plan, index if source_index is None else source_index, has_more_rows)
        if not manifest.is_committed_attempt:
            self.refresh()
            return None
        self.has_added_rows = True
        self.catalog.add_row_group(manifest)
        return self.get_pending_parts(index)

    def create_part_writer(self, compress: bool = False) -> PartWriter:
        return PartWriter(self._storage, self.catalog.metadata, compress)

    def discard_if_empty(self) -> None:
        """Delete the store if no part was ever begun, so that a run with corrected settings is not refused."""
        first_row_group = format_manifest_name(ROW_GROUP_KIND, 0)
        with translate_storage_errors(self._storage, "clean up"):
            if set(self._storage.list_names([""])[0]) <= {METADATA_KEY, first_row_group}:
                roll_back_commit(self._storage, first_row_group)
                self._storage.delete(METADATA_KEY)
                self._storage.remove_empty_directory("")

    def finish(self) -> Store:
        """Index the store, delete the files that no manifest names, and open it."""
        self._snapshot = finalize_store(self.catalog)
        return build_store(self.catalog)


@dataclass(frozen=True)
class PartWriter:
    """Commits the parts of one store. It pickles, so that it can be sent to workers."""

    storage: Storage
    metadata: StoreMetadata
    compress: bool = False

    def validate_access(self) -> None:
        """Check that this process can write to the driver's store: a local path differs from node to node."""
        actual_metadata = read_metadata(self.storage)
        if actual_metadata is None or actual_metadata.id != self.metadata.id:
            raise ClusterError(
                f"a worker cannot see the store {self.storage.location}: put it on a shared disk or on S3"
            )
        temporary_key = f"{secrets.token_hex(8)}{PARTIAL_SUFFIX}"
        with translate_storage_errors(self.storage, "write to"):
            self.storage.write(temporary_key, [b"test"])
            self.storage.delete(temporary_key)

    def is_committed(self, part: PartSpec) -> bool:
        return any(load_manifests(self.storage, [part.name]))

    def commit_part(self, part: PartSpec, data: PartData) -> None:
        """Committing a part twice is harmless: the first commit stays."""
        commit_part(self.storage, part, data, self.compress, can_split=self.metadata.rendering_version > 1)
