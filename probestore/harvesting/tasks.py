"""What the driver sends to a worker, and what it gets back."""

from dataclasses import dataclass

from probestore.data.row_groups import RowGroup
from probestore.errors import InvalidInputError
from probestore.harvesting.input_stream import RowRange
from probestore.harvesting.planner import PlannedGroup
from probestore.harvesting.tokenized_rows import PackedRows
from probestore.prompt_types import RenderedPrompt
from probestore.store.writer import PendingPart


@dataclass(frozen=True)
class PlanTask:
    """The fields of an `InputGroup`."""

    rows: RowGroup
    input_rows: RowGroup | None


@dataclass(frozen=True)
class PlanResult:
    """An invalid row is returned, not raised, so that the rows before its group are still harvested."""

    row_range: RowRange
    outcome: PlannedGroup | InvalidInputError


@dataclass(frozen=True)
class PartTask:
    """`rows` come from planning. If another run planned the part, they are the prompts by input row index."""

    part: PendingPart
    rows: PackedRows | dict[int, RenderedPrompt]
    first_input_row: int  # of the part's row group
