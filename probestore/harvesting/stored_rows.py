"""Walks the store's row groups alongside the input, and checks each against the input rows at its position."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from probestore.config import HarvestConfig
from probestore.errors import InvalidInputError
from probestore.harvesting.input_stream import InputGroup, InputStream
from probestore.store.inputs import find_changed_columns
from probestore.store.row_matcher import choose_source, list_source_row_groups, validate_cells, validate_prompts
from probestore.store.sources import find_open_row_groups
from probestore.store.writer import PendingPart, StoreWriter


@dataclass(frozen=True)
class StoredGroup:
    """A row group of the store whose first prompts are those of `group`, and what remains to be written for it."""

    index: int
    group: InputGroup
    store_row_count: int  # of those prompts or, with windows, of the whole row group
    pending_parts: list[PendingPart]
    changed_columns: list[str]
    ends_source: bool  # the input ends with it, though it was recorded as having more rows

    @property
    def is_up_to_date(self) -> bool:
        return not (self.pending_parts or self.changed_columns or self.ends_source)


class StoredRowChecker:
    """It writes nothing. `source_index` is the source that new rows continue, or None if they begin one."""

    def __init__(self, writer: StoreWriter, stream: InputStream, config: HarvestConfig) -> None:
        self._writer, self._stream, self._config = writer, stream, config
        self.source_index: int | None = None
        self._next_index = 0

    def record_added_group(self, index: int) -> None:
        """Move past a row group that this run has committed."""
        self._next_index = index + 1
        if self.source_index is None:
            self.source_index = index

    def list_indices(self) -> Sequence[int]:
        """The row groups that the input must match, in order."""
        if self._config.append:
            return list_source_row_groups(self._writer.catalog).get(self.source_index, [])
        return range(self._writer.catalog.row_group_count)

    def check_stored_groups(self) -> Iterator[StoredGroup]:
        """Consume the input rows that the writer's snapshot has. Raise InvalidInputError if one differs."""
        if self._writer.metadata is None:
            return
        catalog, append, on_conflict = self._writer.catalog, self._config.append, self._config.on_conflict
        if append and self.source_index is None:
            with self._stream.look_ahead() as groups:
                self.source_index = choose_source(catalog, groups, on_conflict)
        for index in self.list_indices():
            if index < self._next_index:
                continue
            stored = catalog.get_row_group(index).row_group
            if (group := self._stream.take_rows(stored.input_row_count)) is None:
                return
            self._next_index, self.source_index = index + 1, stored.source_index
            changed_columns = []
            if not self._writer.has_same_contents(index, group.content_hash):
                validate_prompts(catalog, index, group, append)
                if append and on_conflict != "update-columns":
                    validate_cells(catalog, index, group)
                changed_columns = find_changed_columns(catalog, index, group.inputs)
            is_last = group.row_count == stored.input_row_count and self._stream.is_exhausted
            yield StoredGroup(
                index,
                group,
                stored.row_count if catalog.metadata.settings.window else group.row_count,
                self._get_pending_parts(index, group),
                changed_columns,
                ends_source=is_last and index in find_open_row_groups(catalog.row_groups, catalog.column_updates),
            )

    def _get_pending_parts(self, index: int, group: InputGroup) -> list[PendingPart]:
        """The uncommitted parts that hold rows of `group`. Raises if one needs rows beyond the input's end too."""
        parts = [
            part for part in self._writer.get_pending_parts(index) if part.input_row_indices.min() < group.row_count
        ]
        if any(part.input_row_indices.max() >= group.row_count for part in parts):
            raise InvalidInputError(
                f"{self._writer.location} is unfinished, and was planned for more than these "
                f"{group.first_row + group.row_count:,} rows: finish it with all of them, "
                "or harvest into another directory"
            )
        return parts
