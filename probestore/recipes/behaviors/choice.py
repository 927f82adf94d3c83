"""`kind = "choice"`: each row has its own options, and the label is the letter of one of them."""

import hashlib
import json
from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import model_validator

from probestore.data.cells import ABSENT, decode_column, read_column
from probestore.data.classes import format_class_name
from probestore.data.columns import find_spellings, has_column
from probestore.data.tables import build_table_from_columns
from probestore.data.template import LETTERS, parse_choices
from probestore.errors import InvalidInputError
from probestore.recipes.behaviors.pattern import PatternBehavior
from probestore.recipes.field_types import Pattern
from probestore.recipes.labels import Indices


class ChoiceBehavior(PatternBehavior):
    kind: Literal["choice"]
    pattern: Pattern
    choices: str = "choices"
    two_choices: bool = False

    @model_validator(mode="after")
    def _validate_letters(self) -> Self:
        if not self.has_group:
            raise ValueError("pattern needs a group around the letter, as in 'Answer: ([A-Z])'")
        if self.classes != tuple(LETTERS[: 2 if self.two_choices and self.classes else len(self.classes)]):
            raise ValueError(f"the classes of a choice are its options' letters from A on, not {list(self.classes)}")
        return self

    def prepare_requests(self, rows: pa.Table) -> pa.Table:
        if self.two_choices:
            return self._keep_two_options(rows)
        for row_index, options in enumerate(self._read_options(rows)):
            if len(options) > len(self.classes or LETTERS):
                raise InvalidInputError(
                    f"row {row_index} (counting from 0) has {len(options)} options, "
                    f"but the classes are {', '.join(self.classes)}"
                )
        return rows

    def validate_inputs(self, rows: pa.Table) -> None:
        self.read_gold(rows, self.classes)

    def discover_classes(self, rows: pa.Table) -> tuple[str, ...]:
        return tuple(LETTERS[: max(map(len, self._read_options(rows)))])

    def encode_targets(self, labels: Sequence[object], rows: pa.Table, classes: Sequence[str]) -> Indices:
        targets = super().encode_targets(labels, rows, classes)
        targets[targets >= np.array([len(options) for options in self._read_options(rows)])] = -1
        return targets

    def read_gold(self, rows: pa.Table, classes: Sequence[str]) -> Indices | None:
        """A gold answer is an index from 0, a letter, or an option's text, tried in that order."""
        if self.gold is None or not has_column(rows.column_names, self.gold):
            return None
        gold = np.full(len(rows), -1, np.int64)
        cells = read_column(rows, self.gold)
        for row_index, (cell, options) in enumerate(zip(cells, self._read_options(rows), strict=True)):
            if (name := format_class_name(cell)) is None:
                continue
            spellings = [*map(str, range(len(options))), *LETTERS[: len(options)].lower()]
            if name not in spellings:
                spellings = [format_class_name(option) or "" for option in options]
            if name not in spellings:
                raise InvalidInputError(
                    f"row {row_index} (counting from 0) has {name[:40]!r} in {self.gold!r}, which is not one of its "
                    f"{len(options)} options: give an index counted from 0, a letter or the option's text"
                )
            gold[row_index] = spellings.index(name) % len(options)
        return gold

    def _read_options(self, rows: pa.Table) -> list[list[str]]:
        row_options = []
        for row_index, cell in enumerate(read_column(rows, self.choices)):
            try:
                row_options.append(parse_choices(cell))
            except ValueError as error:
                message = f"row {row_index} (counting from 0), column {self.choices!r}: {error}"
                raise InvalidInputError(message) from None
        return row_options

    def _keep_two_options(self, rows: pa.Table) -> pa.Table:
        """The paper's setting: the gold option and one other, in random order. A row with two is unchanged."""
        row_options = self._read_options(rows)
        if all(len(options) == 2 for options in row_options):
            return rows
        gold = self.read_gold(rows, self.classes)
        option_pairs: dict[int, object] = {}
        gold_indices: dict[int, object] = {}
        for row_index, options in enumerate(row_options):
            if len(options) == 2:
                continue
            if gold is None or gold[row_index] < 0:
                raise InvalidInputError(f"row {row_index} (counting from 0) needs a gold answer for two_choices = true")
            # The hash of the row's own options, so that no other row affects its prompt.
            options_hash = int.from_bytes(hashlib.sha256(json.dumps(options).encode()).digest()[:8])
            options_hash, gold_index = divmod(options_hash, 2)
            gold_option = options.pop(gold[row_index])
            pair = [options[options_hash % len(options)]]
            pair.insert(gold_index, gold_option)
            option_pairs[row_index], gold_indices[row_index] = pair, gold_index
        assert self.gold is not None
        return _replace_cells(_replace_cells(rows, self.choices, option_pairs), self.gold, gold_indices)


def _replace_cells(rows: pa.Table, name: str, replacements: dict[int, object]) -> pa.Table:
    """Replace the cells of column `name`, by row index, under the spelling that each row has."""
    for spelling in find_spellings(rows.column_names, name):
        cells = decode_column(rows, spelling)
        cells = [cell if cell is ABSENT else replacements.get(index, cell) for index, cell in enumerate(cells)]
        column = build_table_from_columns({spelling: cells})
        rows = rows.set_column(rows.column_names.index(spelling), column.field(0), column.column(0))
    return rows
