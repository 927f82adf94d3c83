"""The base of the kinds whose labels are arbitrary values."""

import itertools
import logging
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, Self

import pyarrow as pa
from pydantic import Field, model_validator

from probestore.data.cells import read_column
from probestore.data.classes import find_distinct_classes, normalize_label
from probestore.data.columns import format_suggestion, has_column
from probestore.recipes.behaviors.base import Behavior, BehaviorLabels, LabelingInputs
from probestore.recipes.class_encoding import MAX_CLASSES, encode_labels, find_classes
from probestore.recipes.field_types import ClassName
from probestore.recipes.labels import Indices

log = logging.getLogger(__name__)


class ClassifierBehavior(Behavior):
    """With no `classes`, they come from the data. `gold` names the column of correct answers."""

    classes: Annotated[tuple[ClassName, ...], Field(max_length=MAX_CLASSES)] = ()
    aliases: dict[str, ClassName] = Field(default_factory=dict)
    gold: str | None = None

    @model_validator(mode="after")
    def _validate_classes(self) -> Self:
        keys = set(map(normalize_label, self.classes))
        if len(keys) == 1 or len(keys) < len(self.classes):
            raise ValueError(f"classes must be two or more different names, not {list(self.classes)}")
        for alias, name in self.aliases.items():
            if keys and normalize_label(name) not in keys:
                suggestion = format_suggestion(name, self.classes)
                raise ValueError(f"alias {alias!r} maps to {name!r}, which is not in classes ({suggestion})")
        return self

    @abstractmethod
    def extract_labels(self, inputs: LabelingInputs) -> Sequence[object]:
        """Each row's label in any spelling, or None."""

    def get_classes(self) -> tuple[str, ...]:
        return self.classes

    def get_label_column(self) -> str | None:
        return self.gold

    def discover_classes(self, rows: pa.Table) -> tuple[str, ...]:
        name = self.get_label_column()
        if name is None or not has_column(rows.column_names, name):
            return ()
        return find_classes(read_column(rows, name), self.aliases, f"column {name!r}")

    def label_rows(self, inputs: LabelingInputs, state: dict[str, Any]) -> BehaviorLabels:
        labels = self.extract_labels(inputs)
        if inputs.train_mask is not None and not state["classes"]:
            train_labels = itertools.compress(labels, inputs.train_mask)
            state["classes"] = list(find_classes(train_labels, self.aliases, "the training rows' labels"))
        targets = self.encode_targets(labels, inputs.rows, state["classes"])
        gold = self.read_gold(inputs.rows, state["classes"])
        return BehaviorLabels(targets, targets >= 0, (targets >= 0) & (True if gold is None else gold >= 0), gold)

    def encode_targets(self, labels: Sequence[object], rows: pa.Table, classes: Sequence[str]) -> Indices:
        return encode_labels(labels, classes, self.aliases)

    def read_gold(self, rows: pa.Table, classes: Sequence[str]) -> Indices | None:
        """The class index of each row's gold answer, or -1. None if no row has one."""
        if not self.gold or not has_column(rows.column_names, self.gold):
            return None
        answers = read_column(rows, self.gold)
        gold = encode_labels(answers, classes, self.aliases)
        if unknown_answers := find_distinct_classes(itertools.compress(answers, gold < 0)):
            log.warning(
                "gold answers that are not in classes (%s) are excluded from accuracy: behavior.aliases maps them",
                ", ".join(repr(name[:40]) for name in unknown_answers[:5]),
            )
        return gold if (gold >= 0).any() else None
