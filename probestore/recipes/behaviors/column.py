"""`kind = "column"`: the label is a column of the row."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import pyarrow as pa

from probestore.data.cells import read_column
from probestore.recipes.behaviors.base import LabelingInputs
from probestore.recipes.behaviors.classifier import ClassifierBehavior
from probestore.recipes.class_encoding import encode_labels
from probestore.recipes.label_validation import find_nonempty_labels, validate_class_labels
from probestore.recipes.labels import Mask


class ColumnBehavior(ClassifierBehavior):
    source: ClassVar = "column"

    kind: Literal["column"]
    column: str

    def get_label_column(self) -> str:
        return self.column

    def depends_on_decoding(self, guarantee_metric: str, is_decoding_declared: bool) -> bool:
        return is_decoding_declared  # Then the labels describe completions, and not requests.

    def validate_inputs(self, rows: pa.Table) -> None:
        read_column(rows, self.column)

    def find_labeled_rows(self, rows: pa.Table) -> Mask:
        labels = read_column(rows, self.column)
        # A value in `classes` or `aliases` is a class, whatever its type.
        pairs = zip(labels, encode_labels(labels, self.classes, self.aliases), strict=True)
        validate_class_labels([label if index < 0 else None for label, index in pairs], f"column {self.column!r}")
        return find_nonempty_labels(labels, self.column)

    def extract_labels(self, inputs: LabelingInputs) -> Sequence[object]:
        return read_column(inputs.rows, self.column)
