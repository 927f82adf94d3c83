"""A harvest's input as a stream of groups, which are parsed, rendered and planned only on demand."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from probestore.config import InputConfig
from probestore.data.row_groups import RowGroup, iterate_row_groups
from probestore.data.rows import DataSource
from probestore.data.sampling import sample_input
from probestore.data.sources import detect_paths
from probestore.errors import InvalidInputError
from probestore.harvesting.planner import PlannedGroup, RowGroupPlanner
from probestore.harvesting.prompt_texts import PromptTexts
from probestore.harvesting.row_cursor import RowCursor

type RowRange = tuple[int, int]  # the first row and the row count


@dataclass(frozen=True, eq=False)
class InputGroup:
    """Consecutive input rows. `input_rows` are the rows of `inputs=`, which are stored in place of `rows`."""

    planner: RowGroupPlanner
    rows: RowGroup
    input_rows: RowGroup | None = None

    @property
    def first_row(self) -> int:
        return self.rows.first_row

    @property
    def row_count(self) -> int:
        return self.rows.row_count

    @property
    def row_range(self) -> RowRange:
        return self.first_row, self.row_count

    @cached_property
    def content_hash(self) -> str:
        """Equal hashes imply equal prompts and stored columns."""
        return self.planner.hash_contents([group.content_hash for group in (self.rows, self.input_rows) if group])

    @cached_property
    def _table(self) -> pa.Table:
        with self.locate_errors():
            return self.rows.read()

    @cached_property
    def inputs(self) -> pa.Table:
        return self.input_rows.read() if self.input_rows else self._table

    @cached_property
    def prompts(self) -> PromptTexts:
        table = self._table
        with self.locate_errors():
            return self.planner.render_prompts(self.rows.add_aliases(table), self.first_row)

    @property
    def prompt_hashes(self) -> np.ndarray:
        return self.prompts.hashes

    @cached_property
    def planned(self) -> PlannedGroup:
        prompts, inputs = self.prompts, self.inputs
        with self.locate_errors():
            return self.planner.plan_rows(prompts, self.first_row, inputs, self.content_hash)

    @property
    def is_planned(self) -> bool:
        return "planned" in vars(self)

    def locate_errors(self) -> AbstractContextManager[None]:
        return self.rows.locate_errors()


class InputStream:
    """An input of one row group is retained with all that is derived from it, and can be read again after `restart`."""

    def __init__(
        self, planner: RowGroupPlanner, source: DataSource, inputs: DataSource | None, config: InputConfig
    ) -> None:
        self._planner, self._source, self._config = planner, source, config
        self._rows = RowCursor(iterate_row_groups(source, config.limit, columns=config.columns, options=config.read))
        self._inputs = None if inputs is None else RowCursor(iterate_row_groups(inputs, config.limit))
        self._cached_groups: dict[RowRange, InputGroup] = {}
        self.only_group: InputGroup | None = None
        self.estimated_row_count: int | None = None
        first_group = self.take_rows()
        assert first_group
        self.initial_row_estimate = self.estimated_row_count  # unlike later estimates, a resumed job has the same
        if self.is_exhausted:
            self.only_group = first_group
        self.push_back(first_group)

    @property
    def is_single_group(self) -> bool:
        return self.only_group is not None

    @property
    def is_exhausted(self) -> bool:
        return self._rows.is_exhausted

    @property
    def has_readable_rows(self) -> bool:
        """False at the end of the input, and where `take_rows` would raise a reader's error."""
        return self._rows.peek_group() is not None

    def take_rows(self, row_count: int | None = None) -> InputGroup | None:
        """The next `row_count` rows, or fewer at the end of the input. By default, the rest of the next row group."""
        if (rows := self._rows.take_rows(row_count)) is None:
            return None
        stop = rows.first_row + rows.row_count
        self.estimated_row_count = stop if self.is_exhausted else rows.estimated_total_rows
        group = InputGroup(self._planner, rows, self._take_input_rows(rows))
        if self.only_group:
            return self._cached_groups.setdefault(group.row_range, group)
        group = self._cached_groups.pop(group.row_range, group)
        self._cached_groups.clear()
        return group

    def peek_group(self) -> InputGroup:
        group = self.take_rows()
        assert group
        self.push_back(group)
        return group

    def read_sample(self) -> InputGroup:
        """Rows from across the input's files or, since another source may be readable only once, the next group."""
        config = self._config
        if not isinstance(self._source, Iterator) and detect_paths(self._source)[1]:
            rows = sample_input(self._source, config.limit, columns=config.columns, options=config.read)
            return InputGroup(self._planner, rows)
        return self.peek_group()

    def push_back(self, group: InputGroup) -> None:
        self._cached_groups[group.row_range] = group
        self._rows.push_back(group.rows)
        if self._inputs and group.input_rows:
            self._inputs.push_back(group.input_rows)

    def restart(self) -> None:
        assert self.only_group
        self._rows, self._inputs = RowCursor([]), self._inputs and RowCursor([])
        self.push_back(self.only_group)

    @contextmanager
    def look_ahead(self) -> Iterator[Iterator[InputGroup]]:
        """Iterate over the remaining groups without consuming them."""
        cursors = list(filter(None, (self._rows, self._inputs)))
        for cursor in cursors:
            cursor.start_recording()
        yield iter(self.take_rows, None)
        for cursor in cursors:
            cursor.rewind()

    def _take_input_rows(self, rows: RowGroup) -> RowGroup | None:
        if self._inputs is None:
            return None
        input_rows = self._inputs.take_rows(rows.row_count)
        input_count = input_rows.row_count if input_rows else 0
        if input_count < rows.row_count or (self.is_exhausted and not self._inputs.is_exhausted):
            prompt_count, input_count = (
                rows.first_row + count + sum(group.row_count for group in iter(cursor.take_rows, None))
                for count, cursor in ((rows.row_count, self._rows), (input_count, self._inputs))
            )
            raise InvalidInputError(f"there are {prompt_count:,} prompts, but inputs has {input_count:,} rows")
        return input_rows
