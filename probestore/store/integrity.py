"""Verifying every byte of a store, and repairing what fails."""

from collections.abc import Callable, Container
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from probestore.errors import CorruptStoreError, InvalidInputError
from probestore.progress import show_progress
from probestore.store import catalog_index
from probestore.store.arrays import CorruptDataError, find_restorable_faults, restore_array, verify_chunks
from probestore.store.catalog import Catalog, validate_part, validate_row_group
from probestore.store.format import (
    CATALOG_INDEX_NAME,
    COLUMN_UPDATE_KIND,
    METADATA_KEY,
    PART_KIND,
    ROW_GROUP_KIND,
    CatalogIndex,
    PartSpec,
    format_manifest_name,
)
from probestore.store.leases import hold_lease
from probestore.store.manifests import (
    Manifest,
    encode_group,
    format_manifest_key,
    load_manifests,
    parse_manifest_numbers,
    roll_back_commit,
)
from probestore.store.metadata import read_metadata
from probestore.store.sources import find_open_row_groups
from probestore.store.storage import Storage

_LOSS_BY_KIND = {
    ROW_GROUP_KIND: "its rows' plan, input columns and later column updates; their parts are kept, and the commands "
    "that added those rows and columns restore the rest",
    COLUMN_UPDATE_KIND: "the input columns that it added or replaced; the command that recorded them restores them",
    PART_KIND: "its rows' activations and completions, which the harvest computes again",
}


@dataclass(frozen=True)
class IntegrityIssue:
    """`name` is a manifest's, or METADATA_KEY. A manifest that is merely not committed is not corrupt.

    If `is_restorable`, a repair keeps every stored value.
    """

    name: str
    message: str
    is_corrupt: bool
    is_restorable: bool = False
    rebuilt_manifest: bytes | None = field(default=None, repr=False)


def verify_store(storage: Storage, selected_names: Container[str] | None = None) -> list[IntegrityIssue]:
    """With `selected_names`, read the arrays of those manifests only."""

    def is_selected(name: str) -> bool:
        return selected_names is None or name in selected_names

    issues = []
    try:
        if read_metadata(storage) is None:
            raise InvalidInputError(f"there is no store at {storage.location}")
    except CorruptDataError as error:
        issues.append(IntegrityIssue(METADATA_KEY, error.detail, is_corrupt=True, is_restorable=True))
    # Before the listing, so that an index which a running harvest writes meanwhile is not compared with an older one.
    index, index_issues = _read_index(storage)
    (names,) = storage.list_names([""])
    row_groups: list[Manifest] = []
    for number in range(max(parse_manifest_numbers(names, ROW_GROUP_KIND), default=0) + 1):
        name, is_contiguous = format_manifest_name(ROW_GROUP_KIND, number), len(row_groups) == number
        validate = partial(validate_row_group, preceding=row_groups) if is_contiguous else None
        manifest, manifest_issues = _verify_manifest(storage, name, validate, is_selected(name))
        issues += manifest_issues
        if manifest and is_contiguous:
            row_groups.append(manifest)
    column_updates = []
    for number in parse_manifest_numbers(names, COLUMN_UPDATE_KIND):
        name = format_manifest_name(COLUMN_UPDATE_KIND, number)
        manifest, manifest_issues = _verify_manifest(storage, name, None, is_selected(name))
        issues += manifest_issues
        column_updates += [manifest] if manifest else []

    tasks = {
        part.name: partial(_verify_planned_part, row_group, part)
        for row_group in row_groups
        for part in row_group.row_group.parts
    }
    unplanned_numbers = [number for number in parse_manifest_numbers(names, PART_KIND) if number >= len(tasks)]
    next_row_group = format_manifest_name(ROW_GROUP_KIND, len(row_groups))
    if unplanned_numbers and all(issue.name != next_row_group for issue in issues):
        message = f"{next_row_group}, which plans {len(unplanned_numbers)} stored parts, is missing"
        issues.append(IntegrityIssue(next_row_group, message, is_corrupt=False))
    if find_open_row_groups(row_groups, column_updates) and all(issue.name != next_row_group for issue in issues):
        message = f"{next_row_group} is missing: the input was not read to its end"
        issues.append(IntegrityIssue(next_row_group, message, is_corrupt=False))
    for name in (format_manifest_name(PART_KIND, number) for number in unplanned_numbers):
        tasks[name] = partial(_verify_unplanned_part, storage, name)
    selected_tasks = [task for name, task in tasks.items() if is_selected(name)]
    with show_progress("Verifying", len(selected_tasks), "parts") as advance, ThreadPoolExecutor() as pool:
        for part_issues in pool.map(lambda task: task(), selected_tasks):
            issues += part_issues
            advance(1)
    if index and not issues:
        index_issues = _compare_index(index, row_groups, names)
    return issues + index_issues


def _read_index(storage: Storage) -> tuple[CatalogIndex | None, list[IntegrityIssue]]:
    try:
        return catalog_index.read_index(storage), []
    except CorruptDataError as error:
        return None, [IntegrityIssue(CATALOG_INDEX_NAME, error.detail, is_corrupt=True, is_restorable=True)]


def _compare_index(index: CatalogIndex, row_groups: list[Manifest], names: list[str]) -> list[IntegrityIssue]:
    """An index that later manifests have superseded is sound."""
    attempt_ids = tuple(manifest.attempt_id for manifest in row_groups[: len(index.row_group_attempt_ids)])
    if attempt_ids == index.row_group_attempt_ids and set(index.column_update_names) <= set(names):
        return []
    message = f"{catalog_index.INDEX_KEY} names a record that was deleted or replaced"
    return [IntegrityIssue(CATALOG_INDEX_NAME, message, is_corrupt=True, is_restorable=True)]


def _verify_planned_part(row_group: Manifest, part: PartSpec) -> list[IntegrityIssue]:
    if detail := _find_manifest_error(row_group.storage, part.name):
        from probestore.store.recovery import rebuild_part_manifest  # imports Arrow

        if manifest_bytes := rebuild_part_manifest(row_group, part):
            message = f"{detail}; its arrays are intact, and a repair rebuilds it from them"
            return [IntegrityIssue(part.name, message, True, is_restorable=True, rebuilt_manifest=manifest_bytes)]
    return _verify_manifest(row_group.storage, part.name, partial(validate_part, part=part))[1]


def _verify_unplanned_part(storage: Storage, name: str) -> list[IntegrityIssue]:
    if detail := _find_manifest_error(storage, name):
        message = f"{detail}; a repair keeps its arrays, and can rebuild it once the harvest has planned its rows again"
        return [IntegrityIssue(name, message, is_corrupt=False)]
    return _verify_manifest(storage, name)[1]


def _find_manifest_error(storage: Storage, name: str) -> str | None:
    try:
        load_manifests(storage, [name])
    except CorruptDataError as error:
        return error.detail
    return None


def _verify_manifest(
    storage: Storage, name: str, validate: Callable[[Manifest], None] | None = None, read_arrays: bool = True
) -> tuple[Manifest | None, list[IntegrityIssue]]:
    def describe_loss(error: CorruptDataError) -> IntegrityIssue:
        loss = next(loss for kind, loss in _LOSS_BY_KIND.items() if name.startswith(kind))
        message = f"{error.detail}; a repair deletes {name} with all of its arrays, which loses {loss}"
        return IntegrityIssue(name, message, is_corrupt=True)

    try:
        (manifest,) = load_manifests(storage, [name])
        if manifest is None:
            message = f"{format_manifest_key(name)} is missing, so {name} is not finished"
            return None, [IntegrityIssue(name, message, is_corrupt=False)]
        if validate:
            validate(manifest)
    except CorruptDataError as error:
        return None, [describe_loss(error)]
    issues = []
    for array in manifest.arrays.values() if read_arrays else ():
        try:
            verify_chunks(storage, array)
        except CorruptDataError as error:
            issues.append(describe_loss(error))
        else:
            for key, fault in find_restorable_faults(storage, array).items():
                issues.append(IntegrityIssue(name, f"{key} {fault}", is_corrupt=True, is_restorable=True))
    return manifest, issues


def repair_store(storage: Storage, issues: list[IntegrityIssue]) -> tuple[set[str], set[str]]:
    """Restore what is restorable, and roll back the other corrupt manifests, for the harvest to write again.

    It acts only on `issues` that a second read confirms, while no writer is active. Returns the names of the restored
    manifests and of those that were rolled back.
    """
    with hold_lease(storage, "repair"):
        confirmed = set(issues) & set(verify_store(storage, {issue.name for issue in issues}))
        rolled_back = {issue.name for issue in confirmed if issue.is_corrupt and not issue.is_restorable}
        restored = {issue.name for issue in confirmed if issue.is_restorable} - rolled_back
        if confirmed:
            catalog_index.delete_index(storage)  # first, so that a repair that is killed leaves no outdated index
        if METADATA_KEY in restored:
            _restore_metadata(storage)
        for issue in confirmed:
            if issue.rebuilt_manifest:
                storage.replace(format_manifest_key(issue.name), issue.rebuilt_manifest)
        for manifest in filter(None, load_manifests(storage, sorted(restored - {METADATA_KEY, CATALOG_INDEX_NAME}))):
            for array in manifest.arrays.values():
                restore_array(storage, array)
        # A row group that a killed command never committed would otherwise be reported by every verification.
        uncommitted = {issue.name for issue in confirmed if not issue.is_corrupt}
        for name in rolled_back | {name for name in uncommitted if not name.startswith(PART_KIND)}:
            roll_back_commit(storage, name)
        if confirmed:
            _rebuild_index(storage)
    return restored, rolled_back


def _rebuild_index(storage: Storage) -> None:
    with suppress(CorruptDataError):  # of a manifest that this repair could not restore, and that verification reports
        catalog = Catalog.find(storage)
        if catalog and catalog.is_finished and catalog.part_count >= catalog_index.MIN_INDEXED_PARTS:
            catalog_index.write_index(storage, catalog.index)


def _restore_metadata(storage: Storage) -> None:
    name = format_manifest_name(ROW_GROUP_KIND, 0)
    manifest = None if _find_manifest_error(storage, name) else load_manifests(storage, [name])[0]
    if manifest is None:
        raise CorruptStoreError(
            f"{storage.location} has lost both copies of its settings, and is left as it is: harvest into a new store"
        )
    storage.replace(METADATA_KEY, encode_group(manifest.row_group.metadata_copy))
