"""Prompts that rows give as token ids."""

from typing import Any

import pyarrow as pa

from probestore.data.cells import read_column
from probestore.data.columns import find_table_column
from probestore.data.json_cells import decode_json_text
from probestore.errors import InvalidInputError
from probestore.prompt_types import TokenPrompt

MAX_TOKEN_ID = 2**31 - 1


def is_token_list(cell: object) -> bool:
    return isinstance(cell, list) and bool(cell) and type(cell[0]) is int


class TokenPromptReader:
    """Decodes a column on first use, so that `input_ids` beside `text` costs nothing and causes no error."""

    def __init__(self, table: pa.Table, first_row: int) -> None:
        self._table, self._first_row = table, first_row
        self._columns: dict[str, list[Any]] = {}
        self._mask_column = find_table_column(table.column_names, "attention_mask")

    def read_prompt(self, row_index: int, name: str) -> TokenPrompt:
        """The ids in column `name`, without the padding that the row's `attention_mask` marks with 0."""
        row_name = f"row {row_index} (counting from 0)"
        token_ids = self._read_cell(row_index, name)
        if token_ids in (None, []):
            raise InvalidInputError(f"{row_name} has nothing in {name!r}")
        if not isinstance(token_ids, list) or set(map(type, token_ids)) != {int}:
            raise InvalidInputError(f"{row_name} has {repr(token_ids)[:40]} in {name!r}, not a list of integers")
        if self._mask_column and (mask := self._read_cell(row_index, self._mask_column)) is not None:
            if not isinstance(mask, list) or len(mask) != len(token_ids) or any(flag not in (0, 1) for flag in mask):
                raise InvalidInputError(
                    f"{row_name} has {repr(mask)[:40]} in {self._mask_column!r}, "
                    f"not a 0 or 1 for each of its {len(token_ids)} token ids"
                )
            token_ids = [token_id for token_id, flag in zip(token_ids, mask, strict=True) if flag]
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id <= MAX_TOKEN_ID:
                raise InvalidInputError(f"{row_name} has {token_id} in {name!r}, which is not a token id")
        return TokenPrompt(token_ids)

    def _read_cell(self, row_index: int, name: str) -> Any:
        if name not in self._columns:
            self._columns[name] = read_column(self._table, name, None, self._first_row)
        return decode_json_text(self._columns[name][row_index - self._first_row])
