"""What a store holds: its row groups, the parts that they plan, and which of those are committed."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from probestore.errors import InvalidInputError
from probestore.store import catalog_index
from probestore.store.arrays import CorruptDataError
from probestore.store.format import (
    COLUMN_UPDATE_KIND,
    PART_COLUMN,
    PART_KIND,
    PLAN_ARRAY,
    POSITION_COLUMN,
    ROW_GROUP_KIND,
    CatalogIndex,
    PartSpec,
    StoreMetadata,
    format_manifest_name,
)
from probestore.store.manifests import Manifest, format_manifest_key, load_manifests, parse_manifest_numbers
from probestore.store.metadata import read_metadata
from probestore.store.sources import find_open_row_groups
from probestore.store.storage import Storage, translate_storage_errors

SCAN_BATCH_SIZE = 1024  # the part manifests that a scan holds at a time
MAX_CACHED_PLAN_ROWS = 1 << 20


def validate_part(manifest: Manifest, part: PartSpec) -> None:
    if manifest.part.hash != part.hash:
        raise CorruptDataError(manifest.storage, format_manifest_key(manifest.name), "was written for other rows")


def validate_row_group(manifest: Manifest, preceding: list[Manifest]) -> None:
    """After a repair a row group may be planned again with other rows, which invalidates those after it."""
    expected_start = 0, 0
    if preceding:
        previous = preceding[-1].row_group
        expected_start = previous.first_row + previous.row_count, previous.parts[-1].number + 1
    if (manifest.row_group.first_row, manifest.row_group.parts[0].number) != expected_start:
        key = format_manifest_key(manifest.name)
        raise CorruptDataError(manifest.storage, key, "does not follow the batch before it")


class Catalog:
    """A snapshot of a store. Manifests and plans are read on first use, and a pickle holds none of them.

    `row_groups`, `parts`, `part_manifests` and `plan` cover the whole store. For some rows, use the methods.
    """

    def __init__(
        self,
        storage: Storage,
        metadata: StoreMetadata,
        index: CatalogIndex,
        missing_part_numbers: Iterable[int] = (),
        is_row_group_missing: bool = False,
    ) -> None:
        self.storage, self.metadata, self.index = storage, metadata, index
        self.missing_part_numbers = set(missing_part_numbers)
        self.is_row_group_missing = is_row_group_missing
        self.has_unread_input = False
        self._clear_caches()

    def _clear_caches(self) -> None:
        self._row_groups: dict[int, Manifest] = {}
        self._column_updates: list[Manifest] | None = None
        self._part_manifests: dict[int, Manifest] = {}
        self._plans: dict[int, np.ndarray] = {}
        self._whole_plan: np.ndarray | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._clear_caches()

    @staticmethod
    def find(storage: Storage) -> Catalog | None:
        """Scan every manifest, as a writer must. Return None if the location is empty."""
        metadata = read_metadata(storage)
        return None if metadata is None else Catalog.scan(storage, metadata)

    @staticmethod
    def load(storage: Storage) -> Catalog:
        """Use the store's index if it is current, and otherwise scan every manifest."""
        metadata = read_metadata(storage)
        if metadata is None:
            raise InvalidInputError(f"there is no store at {storage.location}")
        index = catalog_index.find_current_index(storage, metadata.id)
        return Catalog(storage, metadata, index) if index else Catalog.scan(storage, metadata)

    @staticmethod
    def scan(storage: Storage, metadata: StoreMetadata) -> Catalog:
        with translate_storage_errors(storage, "read a store at"):
            (names,) = storage.list_names([""])
        row_groups = _scan_row_groups(storage, names)
        updates, next_update_number = _scan_column_updates(storage, names, row_groups)
        index = catalog_index.add_row_groups(CatalogIndex(metadata.id), row_groups)
        catalog = Catalog(storage, metadata, catalog_index.add_column_updates(index, updates, next_update_number))
        catalog._row_groups, catalog._column_updates = dict(enumerate(row_groups)), updates
        has_unplanned_parts = max(parse_manifest_numbers(names, PART_KIND), default=-1) >= catalog.part_count
        catalog.is_row_group_missing = not row_groups or has_unplanned_parts
        catalog.has_unread_input = bool(find_open_row_groups(row_groups, updates))
        for numbers in itertools.batched(range(catalog.part_count), SCAN_BATCH_SIZE, strict=False):
            manifests = catalog._read_part_manifests(numbers)
            catalog.index = catalog_index.add_parts(catalog.index, list(manifests.values()))
            catalog.missing_part_numbers.update(number for number in numbers if number not in manifests)
            catalog._part_manifests = manifests
        return catalog

    def add_row_group(self, manifest: Manifest) -> None:
        """Extend the snapshot by the row group that the caller has just committed. Its parts count as missing."""
        self._row_groups[self.row_group_count] = manifest
        self.index = catalog_index.add_row_groups(self.index, [manifest])
        self.missing_part_numbers.update(part.number for part in manifest.row_group.parts)
        self._whole_plan = None

    @property
    def row_count(self) -> int:
        return self.index.row_offsets[-1]

    @property
    def part_count(self) -> int:
        return self.index.part_offsets[-1]

    @property
    def row_group_count(self) -> int:
        return len(self.index.row_group_attempt_ids)

    @property
    def is_finished(self) -> bool:
        return not (self.is_row_group_missing or self.has_unread_input or self.missing_part_numbers)

    def get_row_range(self, row_group_index: int) -> range:
        return range(self.index.row_offsets[row_group_index], self.index.row_offsets[row_group_index + 1])

    def get_row_group(self, row_group_index: int) -> Manifest:
        return self.get_row_groups([row_group_index])[0]

    def get_row_groups(self, row_group_indices: Sequence[int]) -> list[Manifest]:
        unread_indices = [index for index in dict.fromkeys(row_group_indices) if index not in self._row_groups]
        names = [format_manifest_name(ROW_GROUP_KIND, index) for index in unread_indices]
        for index, manifest in zip(unread_indices, self._read_required_manifests(names), strict=True):
            if manifest.attempt_id != self.index.row_group_attempt_ids[index]:
                key = format_manifest_key(manifest.name)
                raise CorruptDataError(self.storage, key, "was replaced after the store was opened or indexed")
            self._row_groups[index] = manifest
        return [self._row_groups[index] for index in row_group_indices]

    def _read_required_manifests(self, names: Sequence[str]) -> Iterator[Manifest]:
        for name, manifest in zip(names, load_manifests(self.storage, names) if names else (), strict=True):
            if manifest is None:
                raise CorruptDataError(self.storage, format_manifest_key(name), "is missing")
            yield manifest

    @property
    def row_groups(self) -> list[Manifest]:
        return self.get_row_groups(range(self.row_group_count))

    @property
    def column_updates(self) -> list[Manifest]:
        if self._column_updates is None:
            self._column_updates = list(self._read_required_manifests(self.index.column_update_names))
        return self._column_updates

    def get_parts(self, part_numbers: Sequence[int]) -> list[PartSpec]:
        offsets = self.index.part_offsets
        row_group_indices = [bisect.bisect_right(offsets, number) - 1 for number in part_numbers]
        row_groups = self.get_row_groups(row_group_indices)
        return [
            manifest.row_group.parts[number - offsets[index]]
            for number, index, manifest in zip(part_numbers, row_group_indices, row_groups, strict=True)
        ]

    @property
    def parts(self) -> list[PartSpec]:
        return [part for manifest in self.row_groups for part in manifest.row_group.parts]

    @property
    def missing_parts(self) -> list[PartSpec]:
        return self.get_parts(sorted(self.missing_part_numbers))

    def find_part_manifests(self, part_numbers: Sequence[int]) -> list[Manifest | None]:
        """Return None for each part that is not committed."""
        self._part_manifests |= self._read_part_manifests(self._select_unread_parts(part_numbers))
        return [self._part_manifests.get(number) for number in part_numbers]

    def _select_unread_parts(self, part_numbers: Sequence[int]) -> list[int]:
        return [
            number
            for number in part_numbers
            if number not in self._part_manifests and number not in self.missing_part_numbers
        ]

    def _read_part_manifests(self, part_numbers: Sequence[int]) -> dict[int, Manifest]:
        parts, manifests = self.get_parts(part_numbers), {}
        names = [part.name for part in parts]
        for part, manifest in zip(parts, load_manifests(self.storage, names) if names else (), strict=True):
            if manifest:
                validate_part(manifest, part)
                manifests[part.number] = manifest
        return manifests

    @property
    def part_manifests(self) -> list[Manifest | None]:
        return self.find_part_manifests(range(self.part_count))

    def iterate_manifest_batches(self) -> Iterator[list[Manifest]]:
        """Yield every committed manifest once, without holding them all."""
        yield [*self.row_groups, *self.column_updates]
        yield list(self._part_manifests.values())
        unread_numbers = self._select_unread_parts(range(self.part_count))
        for numbers in itertools.batched(unread_numbers, SCAN_BATCH_SIZE, strict=False):
            yield list(self._read_part_manifests(numbers).values())

    def read_row_group_plan(self, row_group_index: int) -> np.ndarray:
        """For each of its rows: its part, its position in that part, and the hash of its prompt."""
        (manifest,) = self.get_row_groups([row_group_index])
        return manifest.open_layer(PLAN_ARRAY).read_all()

    @property
    def plan(self) -> np.ndarray:
        """`read_row_group_plan` of every row group, concatenated."""
        if self._whole_plan is None:
            self.get_row_groups(range(self.row_group_count))
            with ThreadPoolExecutor(self.storage.concurrent_read_count) as pool:
                plans = pool.map(self.read_row_group_plan, range(self.row_group_count))
                self._whole_plan = np.concatenate([np.empty((0, 3), np.int64), *plans])
        return self._whole_plan

    def read_plan(self, row_indices: np.ndarray) -> np.ndarray:
        """Return `plan[row_indices]`, reading only the row groups that hold those rows."""
        if self._whole_plan is not None or len(row_indices) >= self.row_count:
            return self.plan[row_indices]
        offsets = self.index.row_offsets
        row_group_indices = np.searchsorted(offsets, row_indices, side="right") - 1
        order = np.argsort(row_group_indices, kind="stable")
        selected_indices, starts = np.unique(row_group_indices[order], return_index=True)
        self.get_row_groups(selected_indices.tolist())
        plan = np.empty((len(row_indices), 3), np.int64)

        def read_row_group(index: int, output_indices: np.ndarray) -> None:
            plan[output_indices] = self._read_plan_rows(index, row_indices[output_indices] - offsets[index])

        arguments = selected_indices.tolist(), np.split(order, starts)[1:]
        if len(selected_indices) <= 1:
            list(map(read_row_group, *arguments, strict=True))
        else:
            with ThreadPoolExecutor(self.storage.concurrent_read_count) as pool:
                list(pool.map(read_row_group, *arguments))
        return plan

    def _read_plan_rows(self, row_group_index: int, local_indices: np.ndarray) -> np.ndarray:
        """Whole plans are cached up to MAX_CACHED_PLAN_ROWS, for callers that read one row at a time."""
        plan = self._plans.get(row_group_index)
        if plan is None:
            row_count = len(self.get_row_range(row_group_index))
            if row_count > MAX_CACHED_PLAN_ROWS:
                return self._row_groups[row_group_index].open_layer(PLAN_ARRAY).read_rows(local_indices)
            if row_count + sum(map(len, list(self._plans.values()))) > MAX_CACHED_PLAN_ROWS:
                self._plans.clear()
            plan = self._plans[row_group_index] = self.read_row_group_plan(row_group_index)
        return plan[local_indices]

    def get_summary(self) -> dict[str, Any]:
        """Return what `probestore info --json` prints."""
        totals, root_attributes = self.index.totals, self.metadata.to_json()
        has_index = self.is_finished and self.part_count >= catalog_index.MIN_INDEXED_PARTS
        return {
            "location": self.storage.location,
            "finished": self.is_finished,
            "rows": self.row_count,
            "rows_done": totals.row_count,
            "parts": self.part_count,
            "parts_done": totals.part_count,
            "prompt_tokens": totals.prompt_token_count,
            "distinct_tokens": totals.distinct_token_count,
            "prefix_tokens": len(self.metadata.prefix_ids),
            "bytes": totals.shard_bytes,
            "files": 1 + has_index + totals.file_count,
            "columns": list(self.index.column_names),
            **{key: root_attributes[key] for key in ("version", "fingerprint", "model", "settings")},
        }


def _scan_row_groups(storage: Storage, names: list[str]) -> list[Manifest]:
    """Return those before the first that is not committed. `names` is the root's listing."""
    numbers = range(len(parse_manifest_numbers(names, ROW_GROUP_KIND)))
    row_groups: list[Manifest] = []
    for manifest in load_manifests(storage, [format_manifest_name(ROW_GROUP_KIND, number) for number in numbers]):
        if manifest is None:
            break
        validate_row_group(manifest, row_groups)
        row_groups.append(manifest)
    return row_groups


def _scan_column_updates(storage: Storage, names: list[str], row_groups: list[Manifest]) -> tuple[list[Manifest], int]:
    """Return those that apply to `row_groups`, and the first free number after them, which the next will have."""
    attempt_ids = {manifest.attempt_id for manifest in row_groups}
    numbers = parse_manifest_numbers(names, COLUMN_UPDATE_KIND)
    manifests = load_manifests(storage, [format_manifest_name(COLUMN_UPDATE_KIND, number) for number in numbers])
    committed = {number: manifest for number, manifest in zip(numbers, manifests, strict=True) if manifest}
    updates = {
        number: manifest
        for number, manifest in committed.items()
        if manifest.column_update.row_group_attempt_id in attempt_ids
    }
    next_number = next(number for number in itertools.count(max(updates, default=-1) + 1) if number not in committed)
    return list(updates.values()), next_number


def group_by_part(plan: np.ndarray) -> dict[int, np.ndarray]:
    """Map each part number to the indices of its rows in `plan`, ordered by their position in the part."""
    order = np.lexsort((plan[:, POSITION_COLUMN], plan[:, PART_COLUMN]))
    part_numbers, starts = np.unique(plan[order, PART_COLUMN], return_index=True)
    return dict(zip(part_numbers.tolist(), np.split(order, starts)[1:], strict=True))
