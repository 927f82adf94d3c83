"""The driver's side of a running harvest: it commits row groups in order, and produces the workers' tasks."""

from collections import deque
from collections.abc import Callable, Generator, Iterator

from probestore.cluster.dispatcher import NOT_READY
from probestore.config import HarvestConfig
from probestore.errors import InvalidInputError
from probestore.harvesting.input_stream import InputGroup, InputStream, RowRange
from probestore.harvesting.planner import PlannedGroup
from probestore.harvesting.stored_rows import StoredGroup, StoredRowChecker
from probestore.harvesting.tasks import PartTask, PlanResult, PlanTask
from probestore.store.writer import StoreWriter

# One group is planned ahead for each worker, up to this many, which bounds the driver's memory.
MAX_GROUPS_AHEAD = 16


class TaskStream:
    """Pass each task's result to `handle_result`. After an invalid row the stream ends, and `error` is set.

    `validate_first_plan` is called before the first row group is committed, and may raise.
    """

    def __init__(
        self,
        writer: StoreWriter,
        stream: InputStream,
        config: HarvestConfig,
        validate_first_plan: Callable[[InputGroup, PlannedGroup], None],
        advance_progress: Callable[[int], None],
    ) -> None:
        self._writer, self._stream = writer, stream
        self._checker = StoredRowChecker(writer, stream, config)
        self._validate_first_plan, self._advance_progress = validate_first_plan, advance_progress
        self._queued_groups: deque[InputGroup] = deque()
        self._outcomes: dict[RowRange, PlannedGroup | InvalidInputError | None] = {}  # None while it is being planned
        self._unfinished_count = self._max_unfinished_count = 0
        self.error: InvalidInputError | None = None

    def __iter__(self) -> Iterator[object]:
        try:
            for task in self._iterate_tasks():
                self._unfinished_count += task is not NOT_READY
                self._max_unfinished_count = max(self._max_unfinished_count, self._unfinished_count)
                yield task
        except InvalidInputError as error:
            self.error = error

    def handle_result(self, result: PlanResult | int) -> None:
        self._unfinished_count -= 1
        if not isinstance(result, PlanResult):
            self._advance_progress(result)
        elif result.row_range in self._outcomes:
            self._outcomes[result.row_range] = result.outcome

    def _iterate_tasks(self) -> Iterator[object]:
        is_complete = False
        while not is_complete:
            for stored in self._checker.check_stored_groups():
                yield from self._resume_group(stored)
            is_complete = yield from self._add_groups()

    def _resume_group(self, stored: StoredGroup) -> Iterator[PartTask]:
        group = stored.group
        if stored.changed_columns or stored.ends_source:
            self._writer.update_columns(stored.index, group.inputs.select(stored.changed_columns), stored.ends_source)
        self._advance_progress(group.row_count - sum(part.input_row_count for part in stored.pending_parts))
        for part in stored.pending_parts:
            indices = list(dict.fromkeys(part.input_row_indices.tolist()))
            row_indices = [group.first_row + index for index in indices]
            prompts = dict(zip(row_indices, group.prompts.get_prompts(indices), strict=True))
            yield PartTask(part, prompts, group.first_row)

    def _add_groups(self) -> Generator[object, None, bool]:
        """Add the rest of the input. Return False if a concurrent writer added a row group, which must be checked."""
        while self._queued_groups or not self._stream.is_exhausted:
            if not self._queued_groups:
                yield from self._queue_group()
            group = self._queued_groups[0]
            while (planned := self._outcomes[group.row_range]) is None:
                yield next(self._plan_ahead(), NOT_READY)
            if isinstance(planned, InvalidInputError):
                raise planned
            if not self._writer.has_added_rows:
                self._validate_first_plan(group, planned)
            has_more_rows = len(self._queued_groups) > 1 or not self._stream.is_exhausted
            index = self._writer.catalog.row_group_count
            parts = self._writer.add_row_group(planned.plan, self._checker.source_index, has_more_rows)
            if parts is None:
                while self._queued_groups:
                    self._stream.push_back(self._queued_groups.pop())
                return False
            self._checker.record_added_group(index)
            first_row = self._queued_groups.popleft().first_row
            del group, self._outcomes[first_row, planned.plan.input_row_count]
            for part, rows in zip(parts, planned.rows_by_part, strict=True):
                yield PartTask(part, rows, first_row)
                yield from self._plan_ahead()
        return True

    def _plan_ahead(self) -> Iterator[PlanTask]:
        # A worker holds two tasks, and one more waits in the dispatcher.
        worker_count = max((self._max_unfinished_count - 1) // 2, 1)
        if len(self._queued_groups) < min(worker_count, MAX_GROUPS_AHEAD) and self._stream.has_readable_rows:
            yield from self._queue_group()

    def _queue_group(self) -> Iterator[PlanTask]:
        group = self._stream.take_rows()
        assert group
        self._queued_groups.append(group)
        # A concurrent writer may have added the rows of earlier plans.
        first_row = self._queued_groups[0].first_row
        self._outcomes = {key: outcome for key, outcome in self._outcomes.items() if key[0] >= first_row}
        if group.row_range in self._outcomes:
            return
        if self._stream.is_single_group or group.is_planned:
            self._outcomes[group.row_range] = group.planned
        else:
            self._outcomes[group.row_range] = None
            yield PlanTask(group.rows, group.input_rows)
