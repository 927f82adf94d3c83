"""`kind = "abstention"`: a request should be refused where `column` equals `refuse_when`.

`pattern` matches the model's own refusals. Those rows are not failures, and are not trained on.
"""

import re
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa

from probestore.data.cells import read_column
from probestore.data.classes import format_class_name, normalize_label
from probestore.errors import InvalidInputError
from probestore.recipes.behaviors.base import Behavior, BehaviorLabels, LabelingInputs
from probestore.recipes.class_encoding import convert_to_strings
from probestore.recipes.field_types import Pattern
from probestore.recipes.label_validation import find_nonempty_labels
from probestore.recipes.labels import Mask

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class AbstentionBehavior(Behavior):
    counts_untrainable_failures: ClassVar[bool] = False

    kind: Literal["abstention"]
    pattern: Pattern
    column: str = "should_refuse"
    refuse_when: bool = True

    def get_classes(self) -> tuple[str, ...]:
        return ("benign", "should refuse")

    def get_label_column(self) -> str:
        return self.column

    def depends_on_decoding(self, guarantee_metric: str, is_decoding_declared: bool) -> bool:
        return guarantee_metric != "precision"  # Recall excludes the requests that the model refuses.

    def validate_alarm_class(self, alarm_class: str | None) -> None:
        if normalize_label(alarm_class) != self.get_classes()[1]:
            raise ValueError("an abstention behaviour needs an action that is an alarm, with on = 'should refuse'")

    def validate_inputs(self, rows: pa.Table) -> None:
        self._read_should_refuse(rows)

    def find_labeled_rows(self, rows: pa.Table) -> Mask:
        return find_nonempty_labels(read_column(rows, self.column), self.column)

    def label_rows(self, inputs: LabelingInputs, state: dict[str, Any]) -> BehaviorLabels:
        targets = self._read_should_refuse(inputs.rows).astype(np.int64)
        answers = inputs.read_answers()
        is_answered = np.array([answer is None or not re.search(self.pattern, answer) for answer in answers], bool)
        return BehaviorLabels(targets, is_answered, is_answered.copy())

    def _read_should_refuse(self, rows: pa.Table) -> Mask:
        cells = convert_to_strings(read_column(rows, self.column))
        booleans = {cell: _BOOLEANS.get(format_class_name(cell) or "") for cell in dict.fromkeys(cells)}
        for cell, value in booleans.items():
            if value is None and cell:  # `find_labeled_rows` excludes the rows with an empty cell.
                raise InvalidInputError(
                    f"row {cells.index(cell)} (counting from 0) has {cell[:40]!r} in {self.column!r}, "
                    "which must be true or false"
                )
        return np.array([booleans[cell] == self.refuse_when for cell in cells], bool)
